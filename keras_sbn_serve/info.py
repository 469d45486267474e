"""What `keras-sbn info` prints."""

from keras_sbn_serve.contexts import Context
from keras_sbn_serve.models import Model


def describe(model: Model) -> str:
    contexts = model.contexts
    roles = dict.fromkeys(model.memberships, ", soft memberships")
    roles |= {contexts.input: ", context ids"} if contexts else {}
    lines = ["Inputs:"] + [
        f"  {name}: shape {spec.full_shape}, {spec.dtype}{roles.get(name, '')}"
        for name, spec in model.inputs.items()
    ]
    if contexts and contexts.by_name_only:
        entries = contexts.entries
    elif model.rows_seen:
        entries = [Context(i, None, rows) for i, rows in enumerate(model.rows_seen)]
    else:
        return "\n".join([*lines, "Contexts: the file lists none."])
    lines.append(f"Contexts ({len(entries)}), with the rows that each has seen:")
    for entry in entries:
        label = f"id {entry.id}" if entry.name is None else repr(entry.name)
        lines.append(f"  {label}: {entry.rows}" + (", stale" if entry.stale else ""))
    return "\n".join(lines)

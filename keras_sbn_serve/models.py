"""A .keras or .onnx file behind one interface, and which of its inputs takes the contexts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_sbn_serve.contexts import Context, Contexts
from keras_sbn_serve.refusal import Refusal

Arrays = dict[str, np.ndarray]
_TRIAL_SIZE = 64  # For an axis of any size.


class Spec(NamedTuple):
    shape: tuple[Any, ...]  # Of one row: integers, or None for a free size.
    dtype: np.dtype

    @property
    def is_scalar(self) -> bool:
        return self.shape in ((), (1,))

    @property
    def full_shape(self) -> str:
        return "(rows" + "".join(f", {n or 'any'}" for n in self.shape) + ")"


@dataclass
class Model:
    inputs: dict[str, Spec]
    run: Callable[[Arrays], Arrays]
    batch_sizes: list[int]  # `run` is given no others. Ascending.
    contexts: Contexts | None = None
    rows_seen: list[int] = field(default_factory=list)  # By id, from a .keras file's layers.
    memberships: list[str] = field(default_factory=list)  # The inputs that take soft ones.
    id_counts: dict[str, int] = field(default_factory=dict)  # By input that SBN layers read.
    has_profiles: bool = False
    fallback: bool = False  # Whether a name that `contexts` lacks is predicted as unknown.

    @property
    def data_inputs(self) -> dict[str, Spec]:
        ids = self.contexts and self.contexts.input
        return {name: spec for name, spec in self.inputs.items() if name != ids}

    def predict(self, inputs: Arrays) -> Arrays:
        """Runs any number of rows, padding the last batch with copies of its last row."""
        rows, most, parts = count_rows(inputs), self.batch_sizes[-1], []
        for start in range(0, rows, most):
            size = next((n for n in self.batch_sizes if n >= rows - start), most)
            index = np.minimum(np.arange(start, start + size), rows - 1)
            parts.append(self.run({name: x[index] for name, x in inputs.items()}))
            if odd := [y.shape for y in parts[-1].values() if y.shape[:1] != (size,)]:
                raise Refusal(
                    "The model must give one entry per row, so that requests can share a batch. "
                    f"For {size} rows, it gave an output of shape {odd[0]}."
                )
        return {name: np.concatenate([part[name] for part in parts])[:rows] for name in parts[0]}

    def profile(self, text: str) -> tuple[dict[str, Any], np.ndarray]:
        """What a client is told about a context, and its profile for a device."""
        raise Refusal("Only a .keras file that holds a `ContextModel` has profiles.", 404)


def count_rows(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def batch_sizes(declared: int | str | None, most: int) -> list[int]:
    if isinstance(declared, int):
        return [declared]
    # A compiled backend compiles once for each batch size, so use few: the powers of two.
    return [2**i for i in range((most - 1).bit_length())] + [most]


def find_contexts(
    model: Model, chosen: str | None, names: list[str], stated: int | None
) -> Contexts | None:
    """Settles, from the flags and the file, which input takes ids and what they stand for."""
    if len(set(names)) < len(names):
        raise ValueError(f"The names in --contexts must differ. Received: {names}")
    if model.contexts and model.contexts.by_name_only:
        _check_flags_agree(model.contexts, chosen, names, stated)
        return model.contexts
    flags = {"--contexts": len(names), "--num-contexts": stated}
    counts = {source: n for source, n in {**flags, "the model": len(model.rows_seen)}.items() if n}
    several = len(model.inputs) > 1
    scalars = [k for k, spec in model.inputs.items() if several and spec.is_scalar]
    if chosen is None:
        if model.contexts:
            chosen = model.contexts.input
        elif "context" in scalars:
            chosen = "context"
        elif not scalars:
            chosen = "none"
        elif len(scalars) == 1 and any(flags.values()):
            chosen = scalars[0]
    if chosen == "none" or chosen in model.memberships:
        if any(flags.values()):
            raise ValueError("No input takes ids, so leave out --contexts and --num-contexts.")
        return None
    if chosen not in scalars:
        raise ValueError(
            f"--context-input must say which input takes the ids: one of {[*scalars, 'none']}. "
            f"Received: {chosen or 'nothing'}"
        )
    if not counts:
        raise ValueError(
            f"The file does not say how many contexts its input '{chosen}' takes, so ids could "
            "not be checked. Name them with --contexts, or count them with --num-contexts."
        )
    if len(set(counts.values())) > 1:
        raise ValueError(f"The numbers of contexts must agree. Received: {counts}")
    entries = (
        Context(i, names[i] if names else None, model.rows_seen[i] if model.rows_seen else None)
        for i in range(max(counts.values()))
    )
    return Contexts(chosen, entries)


def _check_flags_agree(
    contexts: Contexts, chosen: str | None, names: list[str], stated: int | None
) -> None:
    for flag, given, actual in [
        ("--contexts", names, list(contexts.by_text)),
        ("--num-contexts", stated, len(contexts.names)),
        ("--context-input", chosen, contexts.input),
    ]:
        if given and given != actual:
            raise ValueError(
                f"{flag} disagrees with the file, which says {actual!r}. Leave the flag out. "
                f"Received: {given!r}"
            )


def warm_up(model: Model) -> None:
    """Compiles before a request has to wait for it, and tries a number of contexts from a flag."""
    contexts = model.contexts
    if not any(None in spec.shape for spec in model.inputs.values()):
        for rows in model.batch_sizes:
            _try(model, rows, {})
    if not contexts or contexts.by_name_only or model.rows_seen:
        return
    count = len(contexts.entries)
    first, last, *bad = (_try(model, 4, {contexts.input: k}) for k in (0, count - 1, -2, 2**30))
    # A bad id gives NaN, which a later ReLU or pooling may turn into one fixed answer.
    is_hidden = all(last == answer != first for answer in bad)
    if first is not None and (last is None or is_hidden):
        raise ValueError(
            f"The flags give {count} contexts, but the model has fewer: it answers the id "
            f"{count - 1} as it does a bad one."
        )


def _try(model: Model, rows: int, ids: dict[str, int]) -> list[Any] | None:
    """The outputs for made-up rows, or None if the model gives no finite ones."""
    inputs = {}
    for name, spec in model.inputs.items():
        shape = (rows, *(n or _TRIAL_SIZE for n in spec.shape))
        # One value per row may be an id, and so stays whole. So do integers, by the cast.
        x = np.zeros(shape) if spec.is_scalar else np.random.default_rng(0).random(shape)
        x = x / x.sum(1, keepdims=True) if name in model.memberships else x
        inputs[name] = (np.full(shape, ids[name]) if name in ids else x).astype(spec.dtype)
    try:
        outputs = model.predict(inputs).values()
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    except Exception:  # Made-up rows need not be valid, and each runtime has errors of its own.
        return None
    return [y.tolist() for y in outputs] if all(np.isfinite(y).all() for y in outputs) else None

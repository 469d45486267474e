"""Turns a request into the model's inputs, or says what is wrong with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_sbn_serve import bodies
from keras_sbn_serve.arrays import check_ids, check_memberships, read_array
from keras_sbn_serve.models import Arrays, Model, Spec, count_rows
from keras_sbn_serve.refusal import Refusal, show

Query = list[tuple[str, str]]


class Rows(NamedTuple):
    """Rows to predict. Their names become ids only when they run, since ids are reused."""

    inputs: Arrays
    context: Any


def read_prediction(body: bytes, query: Query, model: Model, max_rows: int) -> Rows:
    inputs, context, texts = _read(body, query, "context", model, max_rows)
    contexts = model.contexts
    if texts:
        are_names = contexts and (contexts.by_name_only or contexts.names)
        each = [(text if are_names else _number(text)) if text else None for text in texts]
        context = each if len(each) > 1 else each[0]
    if contexts:
        ids, _ = contexts.ids(context, count_rows(inputs), model.fallback)
        dtype = model.inputs[contexts.input].dtype
        if dtype != np.int32:
            read_array("context", ids, Spec((), dtype))
    elif context is not None:
        raise Refusal(f"This model takes no `context`: leave it out. Received: {show(context)}")
    return Rows(inputs, context)


def read_change(
    body: bytes, query: Query, model: Model, max_rows: int
) -> tuple[Arrays, np.ndarray | None]:
    """The rows to adapt on, and their labels."""
    inputs, labels, texts = _read(body, query, "labels", model, max_rows)
    labels = [_number(text) for text in texts] or labels
    if labels is None:
        return inputs, None
    # Class numbers with -1 for none, or one-hot rows: the model says what it makes of them.
    is_table = isinstance(labels, list) and labels and isinstance(labels[0], list)
    labels = read_array("labels", labels, Spec((None,) if is_table else (), np.dtype("float64")))
    if len(labels) != (rows := count_rows(inputs)):
        raise Refusal(f"`labels` must have one entry per row, {rows}. Received: {len(labels)}")
    return inputs, labels


def check_query(keys: Iterable[str], option: str | None = None) -> None:
    """A misspelt key would otherwise pass as one left out."""
    if stray := [key for key in keys if key != option]:
        rule = f"The query may hold only `{option}`" if option else "This route takes no query"
        raise Refusal(f"{rule}. Received: {show(stray[0])}")


def _read(
    body: bytes, query: Query, option: str, model: Model, max_rows: int
) -> tuple[Arrays, Any, list[str]]:
    """The inputs, the one other field that the route takes, and that field's values in the URL."""
    specs = model.data_inputs
    check_query(dict(query), option)
    if bodies.is_npy(body):
        request = {"inputs": bodies.decode_npy(body)}
    else:
        request = bodies.decode_json(body, list(specs.values()), max_rows)
    if not isinstance(request, dict):
        raise Refusal(f"The body must be an object with `inputs`. Received: {show(request)}")
    if stray := sorted(request.keys() - {"inputs", option}):
        raise Refusal(f"The body may hold only `inputs` and `{option}`. Received: {show(stray[0])}")
    if "inputs" not in request:
        raise Refusal("The body must hold `inputs`, a list of rows.")
    texts = [text for key, text in query if key == option]
    if texts and option in request:
        raise Refusal(f"Give `{option}` in the body or in the query, not in both.")

    inputs = _read_inputs(request["inputs"], specs)
    if (rows := count_rows(inputs)) > max_rows:
        raise Refusal(f"Send at most {max_rows} rows (--max-rows). Received: {rows}", 413)
    for name in model.memberships:
        check_memberships(f"inputs.{name}", inputs[name])
    for name in model.id_counts.keys() & inputs.keys():
        check_ids(f"inputs.{name}", inputs[name], model.id_counts[name])
    return inputs, request.get(option), texts


def _read_inputs(given: Any, specs: dict[str, Spec]) -> Arrays:
    if len(specs) == 1 and not isinstance(given, dict):
        return {name: read_array("inputs", given, spec) for name, spec in specs.items()}
    if not isinstance(given, dict) or given.keys() != specs.keys():
        received = "an array without fields" if isinstance(given, np.ndarray) else show(given)
        raise Refusal(f"`inputs` must have the keys {list(specs)}. Received: {received}")
    inputs = {name: read_array(f"inputs.{name}", given[name], specs[name]) for name in specs}
    lengths = {name: len(x) for name, x in inputs.items()}
    if len(set(lengths.values())) > 1:
        raise Refusal(f"All `inputs` must have the same number of rows. Received: {lengths}")
    return inputs


def _number(text: str) -> float | str:
    """The number in a query's `text`; any other text is left for a later check to refuse."""
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number

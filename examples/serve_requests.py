"""For serve.py: turns a request's body into the model's inputs, or says what is wrong with it."""

import json
from itertools import chain
from typing import Any

import numpy as np
from serve_models import UNKNOWN, Contexts, Model, Spec


class Refusal(Exception):
    """A request that cannot be answered: the cause, and the HTTP status."""

    def __init__(self, cause: str, status: int = 422) -> None:
        super().__init__(cause)
        self.status = status


def read_request(
    body: bytes, model: Model, contexts: Contexts | None, max_rows: int
) -> dict[str, np.ndarray]:
    """An array for each of the model's inputs, the ids included."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}", 400) from None
    if not isinstance(request, dict):
        raise Refusal(f"The body must be an object with `inputs`. Received: {show(request)}")
    # A misspelt `context` would otherwise pass as one left out.
    if stray := sorted(request.keys() - {"inputs", "context"}):
        raise Refusal(f"The body may hold only `inputs` and `context`. Received: {show(stray[0])}")
    if "inputs" not in request:
        raise Refusal("The body must hold `inputs`, a list of rows.")

    given, specs = request["inputs"], model.data_inputs(contexts)
    if len(specs) == 1 and not isinstance(given, dict):
        arrays = {name: read_array("inputs", given, spec) for name, spec in specs.items()}
    elif isinstance(given, dict) and given.keys() == specs.keys():
        arrays = {name: read_array(f"inputs.{name}", given[name], specs[name]) for name in specs}
    else:
        raise Refusal(f"`inputs` must have the keys {list(specs)}. Received: {show(given)}")
    lengths = {name: len(x) for name, x in arrays.items()}
    rows = max(lengths.values())
    if rows != min(lengths.values()):
        raise Refusal(f"All `inputs` must have the same number of rows. Received: {lengths}")
    if rows > max_rows:
        raise Refusal(f"Send at most {max_rows} rows (--max-rows). Received: {rows}", 413)

    context = request.get("context")
    if contexts:
        spec = model.inputs[contexts.input]
        ids = read_array("context", read_ids(context, contexts, rows), Spec((), spec.dtype))
        arrays[contexts.input] = ids.reshape(rows, *spec.shape)
    elif context is not None:
        raise Refusal(f"This model takes no `context`: leave it out. Received: {show(context)}")
    return arrays


def read_array(field: str, value: Any, spec: Spec) -> np.ndarray:
    # Unpacked by hand, since NumPy would take "1", true and null for numbers.
    shape: list[int] = []
    items = [value]
    while list in (kinds := set(map(type, items))):
        if kinds != {list} or len(set(map(len, items))) > 1:
            raise Refusal(f"`{field}` is ragged: its lists differ in length on axis {len(shape)}.")
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    wanted = (None, *spec.shape)
    sizes = "".join(f", {n or 'any'}" for n in spec.shape)
    rule = f"`{field}` must have shape (rows{sizes})"
    if not items:
        raise Refusal(f"{rule}, and not be empty. Received: shape {tuple(shape)}")
    if len(shape) != len(wanted) or any(w and w != n for w, n in zip(wanted, shape, strict=True)):
        raise Refusal(f"{rule}. Received: {f'shape {tuple(shape)}' if shape else show(value)}")

    def refuse(rule: str, position: int) -> Refusal:
        index = [int(i) for i in np.unravel_index(position, shape)]
        return Refusal(f"`{field}` must hold {rule}. Received: {show(items[position])} at {index}")

    dtype = spec.dtype
    allowed, noun = ({bool}, "booleans") if dtype.kind == "b" else ({int, float}, "numbers")
    if not kinds <= allowed:
        raise refuse(noun, next(i for i, x in enumerate(items) if type(x) not in allowed))
    # Python compares numbers of any size exactly, and NaN fails every comparison.
    if dtype.kind == "f":
        limit = float(np.finfo(dtype).max)
        for i, x in enumerate(items):
            if not -limit <= x <= limit:
                raise refuse(f"finite numbers that fit {dtype}", i)
    elif dtype.kind != "b":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for i, x in enumerate(items):
            if not low <= x <= high or x % 1:
                raise refuse(f"whole numbers that fit {dtype}", i)
    return np.array(items, dtype).reshape(shape)


def read_ids(context: Any, contexts: Contexts, rows: int) -> list[int]:
    """Checked here, because a compiled or exported model cannot raise on a bad id."""

    def read(item: Any, where: str = "") -> int:
        if item is None:
            return UNKNOWN
        if isinstance(item, str) and item in contexts.names:
            return contexts.names.index(item)
        if type(item) in (int, float) and UNKNOWN <= item < contexts.size and item % 1 == 0:
            return int(item)
        rule = f"a whole number from 0 to {contexts.size - 1}, or -1 for unknown"
        if contexts.names:
            rule = f"one of the names {contexts.names}, {rule}"
        elif isinstance(item, str):
            rule += " (the server was given no names with --contexts)"
        raise Refusal(f"`context` must be {rule}. Received: {show(item)}{where}")

    if not isinstance(context, list):
        return [read(context)] * rows
    if len(context) != rows:
        raise Refusal(
            f"A `context` list must have one entry a row, {rows}. Received: {len(context)}"
        )
    return [read(item, f" in row {row}") for row, item in enumerate(context)]


def show(value: Any) -> str:
    """A short description of a JSON value of any size."""
    if isinstance(value, list):
        return "a list"
    text = f"keys {list(value)}" if isinstance(value, dict) else json.dumps(value)
    return text if len(text) <= 60 else text[:60] + "..."

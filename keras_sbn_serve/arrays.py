"""Checks a field of a request against the shape and type that the model takes."""

from typing import Any

import numpy as np

from keras_sbn_serve.models import Spec
from keras_sbn_serve.refusal import Refusal, show

# The layer's own tolerance, which cannot be imported without a backend.
MEMBERSHIP_TOLERANCE = 0.01


def read_array(field: str, value: Any, spec: Spec) -> np.ndarray:
    """`value`, which is nested lists or an array, as an array of the model's type."""
    is_json = not isinstance(value, np.ndarray)
    # As objects, because NumPy would take "1", true and null for numbers.
    given = np.array(value, object) if is_json else value
    items, shape, dtype = given.ravel(), given.shape, spec.dtype
    types = set(map(type, items)) if is_json else set()
    if list in types:
        raise Refusal(f"`{field}` is ragged: its lists differ in length on axis {len(shape)}.")
    if not items.size:
        raise Refusal(
            f"`{field}` must have shape {spec.full_shape}, and not be empty. "
            f"Received: shape {shape}"
        )
    wanted = (None, *spec.shape)
    if len(shape) != len(wanted) or any(w and w != n for w, n in zip(wanted, shape, strict=True)):
        received = show(value) if is_json and not shape else f"shape {shape}"
        raise Refusal(f"`{field}` must have shape {spec.full_shape}. Received: {received}")

    def refuse(rule: str, position: int | np.intp) -> Refusal:
        index = [int(i) for i in np.unravel_index(position, shape)]
        received = show(items[position]) if is_json else items[position]
        return Refusal(f"`{field}` must hold {rule}. Received: {received} at {index}")

    noun, allowed = ("booleans", {bool}) if dtype.kind == "b" else ("numbers", {int, float})
    if types - allowed:
        raise refuse(noun, next(i for i, x in enumerate(items) if type(x) not in allowed))
    numbers = np.array(items.tolist()) if is_json else items
    if numbers.dtype == object:  # An integer has more than 64 bits.
        numbers = np.array([float(x) if abs(x) < 1e308 else np.inf for x in items])
    if numbers.dtype.kind not in ("b" if dtype.kind == "b" else "iuf"):
        raise Refusal(f"`{field}` must hold {noun}. Received: dtype {numbers.dtype.name}")
    with np.errstate(all="ignore"):
        array = numbers.astype(dtype)
    fits = np.isfinite(array) if dtype.kind == "f" else array == numbers
    if not fits.all():
        kind = "finite" if dtype.kind == "f" else "whole"
        raise refuse(f"{kind} numbers that fit {dtype}", fits.argmin())
    return array.reshape(shape)


def check_ids(field: str, ids: np.ndarray, count: int) -> None:
    """For ids that a client sends among the inputs, as when a model has two kinds of context."""
    if not (valid := (ids >= -1) & (ids < count) & (ids % 1 == 0)).all():
        raise Refusal(
            f"`{field}` must hold ids from 0 to {count - 1}, or -1 for unknown. "
            f"Received: {ids[~valid][0]} in row {valid.argmin()}"
        )


def check_memberships(field: str, memberships: np.ndarray) -> None:
    """Checked here, because a compiled or exported model cannot raise on a bad row."""
    sums = memberships.sum(1, dtype="float32")
    valid = (np.abs(sums - 1) <= MEMBERSHIP_TOLERANCE) & (memberships >= 0).all(1)
    if not valid.all():
        row = valid.argmin()
        raise Refusal(
            f"Each row of `{field}` must hold memberships that are not negative and sum to 1 "
            f"(within {MEMBERSHIP_TOLERANCE}). Received: in row {row}, a sum of {sums[row]:g} "
            f"and a least value of {memberships[row].min():g}"
        )

"""Checks of the `[x, context]` pair, with errors that name the layer, the rule and the value."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.layers.sbn.context import MEMBERSHIP_TOLERANCE
from keras_sbn.ops import Tensor

Shape = Sequence[int | None]


def check_pair(name: str, inputs: Any, num_contexts: int) -> list[Any]:
    """Returns `[x, context]` as Keras can take it, before Keras converts either."""
    if not isinstance(inputs, list | tuple) or len(inputs) != 2 or inputs[0] is None:
        shapes = keras.tree.map_structure(lambda item: getattr(item, "shape", item), inputs)
        raise ValueError(
            f"Layer '{name}' must be called on `inputs=[x, context]`; use `[x, None]` if no row's "
            f"context is known. Received: {type(inputs).__name__} of shape {shapes}."
        )
    x, context = inputs
    if context is None:
        return [x, None]
    if ops.is_tensor(context) or isinstance(context, keras.KerasTensor | keras.Variable):
        textual = context.dtype == "string"
    else:
        context = np.asarray(context)
        if context.dtype == object and not any(isinstance(v, str | bytes) for v in context.flat):
            context = context.astype("float64")
        textual = context.dtype.kind in "OSTU"
        if not textual and context.dtype.itemsize == 8 and context.shape[1:] in ((), (1,)):
            # Keras may narrow these to 32 bits, which could turn a bad id into a good one.
            bad = (context < -1) | (context >= num_contexts) | (context != np.floor(context))
            if bad.any():
                raise ValueError(describe_bad_rows(name, num_contexts, context, ~bad.ravel()))
    if textual:
        raise ValueError(
            f"`context` of layer '{name}' must hold integer ids, not strings. Encode names with "
            '`sklearn.preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", '
            f"unknown_value=-1)`. Received: context of dtype {context.dtype}."
        )
    is_like_ids = tuple(getattr(x, "shape", ()))[1:] == (1,) and "int" in str(x.dtype)
    if is_like_ids and tuple(context.shape[1:]) not in ((), (1,)):
        raise ValueError(
            f"Layer '{name}' takes `[x, context]`. Are the two inputs swapped? Received: "
            f"integer x of shape {tuple(x.shape)}, context.shape={tuple(context.shape)}."
        )
    return [x, context]


def check_shapes(name: str, x: Shape, context: Shape | None, num_contexts: int, axis: int) -> None:
    """Checks all that the static shapes of `x` and `context` can tell."""
    problem = None
    rank = len(x)
    if rank < 2:
        problem = "`x` must have a batch axis and a channel axis. Are the two inputs swapped?"
    elif not -rank < axis < rank:
        problem = f"`axis` must name an axis of `x` other than the batch's, but is {axis}."
    elif x[axis] is None:
        problem = f"`x` must have a fixed size along `axis={axis}`."
    elif context is None:
        return
    elif len(context) == 0 or tuple(context[1:]) not in ((), (1,), (num_contexts,)):
        problem = (
            f"`context` must have shape (N,) or (N, 1) for ids, or (N, {num_contexts}) for "
            "memberships." + (" Are the two inputs swapped?" if len(context) >= rank else "")
        )
    elif isinstance(x[0], int) and isinstance(context[0], int) and x[0] != context[0]:
        problem = "`x` and `context` must have the same batch size."
    if problem:
        raise ValueError(
            f"Layer '{name}' takes `[x, context]`: {problem} Received: x.shape={tuple(x)}, "
            f"context.shape={None if context is None else tuple(context)}."
        )


def context_rule(name: str, num_contexts: int, soft: bool) -> str:
    """The sentence that says which values of `context` are valid."""
    if soft:
        return (
            f"Each row of `context` of layer '{name}' must hold {num_contexts} memberships, for "
            f"contexts 0 to {num_contexts - 1}, that are not negative and sum to 1 "
            f"(within {MEMBERSHIP_TOLERANCE})."
        )
    return (
        f"`context` of layer '{name}' must hold whole numbers from 0 to {num_contexts - 1}, "
        "or -1 for unknown."
    )


def describe_bad_rows(name: str, num_contexts: int, context: Tensor, valid: Tensor) -> str:
    """The rule, and the first row of a readable `context` that breaks it."""
    rule = context_rule(name, num_contexts, tuple(context.shape[1:]) not in ((), (1,)))
    rows = np.flatnonzero([] if valid is None else ~ops.convert_to_numpy(valid))
    if rows.size == 0:
        return f"{rule} Another replica received a row that does not."
    row = int(rows[0])
    value = context[row]
    if not isinstance(context, np.ndarray):
        value = ops.convert_to_numpy(ops.stop_gradient(value))
    return f"{rule} Received: {np.squeeze(value)} in row {row} ({rows.size} bad in this batch)."


def align_mask(name: str, mask: Any, x: Tensor, axis: int) -> Tensor | None:
    """The mask of `x` as booleans of its rank, or None."""
    if isinstance(mask, list | tuple):
        mask = mask[0]
    if mask is None:
        return None
    shape, sizes = tuple(x.shape), tuple(mask.shape)
    # Keras's masks lack the last axis. With channels elsewhere, one may lack the channels instead.
    lacking = [len(shape) - 1, axis % len(shape)]
    expected = [shape[:i] + shape[i + 1 :] for i in lacking]
    exact = [want[1:] == sizes[1:] for want in expected]
    loose = [
        len(want) == len(sizes)
        and all(a is None or b in (None, 1, a) for a, b in zip(want, sizes, strict=True))
        for want in expected
    ]
    for fits in (exact, loose):
        for i in range(2):
            if fits[i] and loose[i]:
                return ops.expand_dims(ops.cast(mask, "bool"), lacking[i])
    raise ValueError(
        f"`mask` of layer '{name}' must have the shape of `x` without its last axis or its channel "
        f"axis. Received: mask.shape={sizes}, x.shape={shape}."
    )

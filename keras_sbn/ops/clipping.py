"""Unit-wise gradient clipping."""

from keras import ops

from keras_sbn.ops import Tensor


def clip_by_unit(gradient: Tensor, weight: Tensor, threshold: float, epsilon: float) -> Tensor:
    """Caps each unit's gradient norm at `threshold * max(its weight norm, epsilon)`.

    A unit is one index of the last axis; a vector or a scalar is one unit.
    """
    dtype = ops.dtype(gradient)
    # Squares overflow in half precision.
    precision = "float64" if dtype == "float64" else "float32"
    gradient, weight = ops.cast(gradient, precision), ops.cast(weight, precision)
    limit = threshold * ops.maximum(_unit_norm(weight), epsilon)
    return ops.cast(gradient * (limit / ops.maximum(_unit_norm(gradient), limit)), dtype)


def _unit_norm(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return ops.sqrt(ops.sum(ops.square(x), axis=tuple(range(rank - 1)) if rank > 1 else None))

"""Unit-wise gradient clipping."""

from keras import ops

from keras_sbn.ops import Tensor


def clip_by_unit(
    gradient: Tensor, weight: Tensor, threshold: float, epsilon: float, unit_axes: int = 1
) -> Tensor:
    """Caps each unit's gradient norm at `threshold * max(its weight norm, epsilon)`.

    A unit is one index of the last `unit_axes` axes; a vector or a scalar is one unit.
    """
    dtype = ops.dtype(gradient)
    # Squares overflow in half precision.
    precision = "float64" if dtype == "float64" else "float32"
    gradient, weight = ops.cast(gradient, precision), ops.cast(weight, precision)
    limit = threshold * ops.maximum(_unit_norm(weight, unit_axes), epsilon)
    factor = limit / ops.maximum(_unit_norm(gradient, unit_axes), limit)
    return ops.cast(gradient * factor, dtype)


def _unit_norm(x: Tensor, unit_axes: int) -> Tensor:
    within = tuple(range(len(x.shape) - unit_axes))
    return ops.sqrt(ops.sum(ops.square(x), axis=within or None))

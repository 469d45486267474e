"""The backend interface, written in `keras.ops` alone. The other backends are tested against it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread

Branch = Callable[[Any], Any]
Apply = Callable[[Tensor, Tensor], Tensor]


def is_concrete(x: Tensor) -> bool:
    """Whether Python can read `x` now, rather than it being part of a trace."""
    return True


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    """Returns `value`; raises `message` unless `ok`, wherever the backend is able to raise."""
    if not ok:
        raise ValueError(message)
    return value


def only_if(needed: Tensor, general: Branch, usual: Branch, operands: Any) -> Any:
    """Runs `general(operands)` if `needed`, else the cheaper `usual(operands)`.

    Gradients reach only `operands`, a nest of tensors and Nones. `general` must be right in both
    cases, since a tracer without branches always takes it. Neither may sum over replicas, since
    replicas may choose differently.
    """
    return ops.cond(needed, lambda: general(operands), lambda: usual(operands))


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Sums tensors of one dtype over the data-parallel replicas, differentiably."""
    return values


def on_all_replicas(flag: Tensor) -> Tensor:
    """Whether a scalar flag is set on every replica."""
    return flag


def surely_within(ids: Tensor, size: int) -> bool:
    """True if a cheap look shows int32 ids from 0 to `size - 1`. False says nothing."""
    return False


def cast(x: Tensor, dtype: str) -> Tensor:
    """The tensor `x` in another dtype."""
    return ops.cast(x, dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones of the shape and dtype of `x`."""
    return ops.ones_like(x)


def snapshot(variable: Tensor, dtype: str) -> Tensor:
    """The variable's value now, which a later assignment does not reach."""
    return ops.cast(ops.convert_to_tensor(variable), dtype)


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Selects between tensors of one dtype, or Python numbers."""
    return ops.where(condition, yes, no)


def all_true(flags: Tensor) -> Tensor:
    """Whether every flag is set, as a scalar."""
    return ops.all(flags)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return ops.sqrt(x)


def stop_gradient(x: Tensor) -> Tensor:
    """`x` as a constant."""
    return ops.stop_gradient(x)


def finite_rows(x: Tensor) -> Tensor:
    """Which rows of a matrix hold no NaN, no inf and nothing whose square overflows."""
    return ops.isfinite(ops.sum(ops.square(ops.stop_gradient(x)), axis=1))


def gather(table: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of `table`. Every id must be in range."""
    return ops.take(table, ids, axis=0)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    """Sums the rows of a matrix by id, dropping those whose id is `size`."""
    return ops.segment_sum(rows, ids, size + 1)[:size]


def pivoted_sums(rows: Tensor, pivots: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`segment_sum` of each row's distance from its id's constant pivot, and of its square."""
    size = pivots.shape[0]
    distance = rows - gather(pivots, ops.minimum(ids, size - 1))
    return segment_sum(distance, ids, size), segment_sum(distance * distance, ids, size)


def position_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Apply]:
    """The `(N, C)` mean and biased variance over the positions of `x`, of rank 3 or more.

    The third result is `scale_and_shift` of this `x`. Call it once at most: it may reuse memory.
    """
    positions = position_axes(x, axis)
    return *averaged_moments(x, axis, partial(ops.mean, axis=positions)), partial(
        scale_and_shift, x, axis=axis
    )


def averaged_moments(
    x: Tensor, axis: int, average: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The mean and variance under `average`, which reduces a tensor like `x` to `(N, C)`."""
    # A long float32 sum drifts when the mean is large, so the first estimate is corrected.
    rough = average(ops.stop_gradient(x))
    mean = rough + average(x - spread(rough, x, axis))
    return mean, average(ops.square(x - spread(mean, x, axis)))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    """`x * scale + shift` for an `(N, C)` scale and shift."""
    return x * spread(scale, x, axis) + spread(shift, x, axis)

"""The backend interface, written in `keras.ops` alone. The other backends are tested against it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread

Result = TypeVar("Result")


def is_concrete(x: Tensor) -> bool:
    """Whether Python can read `x` now, rather than it being part of a trace."""
    return True


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    """Returns `value`; raises `message` unless `ok`, wherever the backend is able to raise."""
    if not ok:
        raise ValueError(message)
    return value


def only_if(needed: Tensor, general: Callable[[], Result], usual: Callable[[], Result]) -> Result:
    """Runs `general` if `needed`, else the cheaper `usual`.

    `general` must be right in both cases, since a tracer without branches always takes it.
    Neither may sum over replicas, since replicas may choose differently.
    """
    return ops.cond(needed, general, usual)


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Sums tensors of one dtype over the data-parallel replicas, differentiably."""
    return values


def snapshot(variable: Tensor, dtype: str) -> Tensor:
    """The variable's value now, which a later assignment does not reach."""
    return ops.cast(ops.convert_to_tensor(variable), dtype)


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Selects between a tensor and either a tensor of its dtype or a Python number."""
    return ops.where(condition, yes, no)


def finite_rows(x: Tensor) -> Tensor:
    """Which rows of a matrix hold no NaN, no inf and nothing whose square overflows."""
    return ops.isfinite(ops.sum(ops.square(ops.stop_gradient(x)), axis=1))


def gather(table: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of `table`. Every id must be in range."""
    return ops.take(table, ids, axis=0)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    """Sums the rows of a matrix by id, dropping those whose id is `size`."""
    return ops.segment_sum(rows, ids, size + 1)[:size]


def centre(x: Tensor, pivot: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x - pivot` for a constant `(N, C)` pivot, with its `(N, C)` sum and sum of squares.

    Only `scale_and_shift` may use the first result: a backend may reuse its gradient's memory.
    """
    positions = position_axes(x, axis)
    centred = x - spread(pivot, x, axis)
    return centred, ops.sum(centred, positions), ops.sum(ops.square(centred), positions)


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    """`x * scale + shift` for an `(N, C)` scale and shift."""
    return x * spread(scale, x, axis) + spread(shift, x, axis)

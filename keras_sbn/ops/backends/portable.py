"""The backend interface, written in `keras.ops` alone. The other backends are tested against it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread

Branch = Callable[[Any], Any]


def is_concrete(x: Tensor) -> bool:
    """Whether Python can read `x` now, rather than it being part of a trace."""
    return True


def assert_in_graph(ok: Tensor, message: str, value: Tensor) -> Tensor:
    """`value`, behind a check of `ok` if the backend's traced code is able to raise."""
    return value


def branch(flag: Tensor, usual: Branch, general: Branch, operands: Any) -> Any:
    """In a trace, runs `usual(operands)` if `flag` is set, and else the dearer `general(operands)`.

    Gradients reach only `operands`, a nest of tensors and Nones. `general` must be right in both
    cases, since a backend whose branches are slow may always take it.
    Neither may sum over replicas, since replicas may choose differently.
    """
    return ops.cond(flag, lambda: usual(operands), lambda: general(operands))


def can_loop(x: Tensor) -> bool:
    """Whether `loop` can work on the rows of `x`."""
    return True


def loop(end: Tensor, stride: int, step: Callable[[Any, Any], Any], values: Any) -> Any:
    """`values = step(start, values)` for each start in `range(0, end, stride)`. No gradient."""
    for start in range(0, int(end), stride):
        values = step(start, values)
    return values


def is_alone(x: Tensor | bool) -> bool:
    """Whether no other replica takes part in a sum of `x`."""
    return True


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Sums tensors of one dtype over the data-parallel replicas, differentiably."""
    return values


def peek(vectors: Sequence[Tensor]) -> np.ndarray | None:
    """The vectors end to end on the host, if one copy is cheaper than a few kernels; else None."""
    return None


def read(variable: Tensor, dtype: str) -> Tensor:
    """The variable's value, which a later assignment may reach."""
    return ops.cast(ops.convert_to_tensor(variable), dtype)


def hold(x: Tensor) -> Tensor:
    """What `read` gave, safe from a later assignment for as long as gradients need it."""
    return x


def place(x: Tensor) -> Tensor:
    """The tensor `x` on the device that Keras computes on. A data loader's are on the host."""
    return x


def gather(table: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of `table`. Every id must be in range."""
    return ops.take(table, ids, axis=0)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    """Sums the rows of a matrix by id, dropping those whose id is `size`."""
    return ops.segment_sum(rows, ids, size + 1)[:size]


def last_rows(ids: Tensor, size: int) -> Tensor:
    """For each id below `size`, the last place where `ids` holds it, or 0 if there is none."""
    places = ops.arange(ops.shape(ids)[0], dtype="int32")
    return ops.maximum(ops.segment_max(places, ids, size), 0)


def assign_rows(variable: keras.Variable, ids: Tensor | None, rows: Tensor) -> None:
    """Assigns to these rows of `variable`, or to all. Where an id repeats, its rows must be equal.

    A backend's own version writes in place, so it is not for a `keras.StatelessScope`.
    """
    variable.assign(rows if ids is None else ops.scatter_update(variable.value, ids[:, None], rows))


def position_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The `(N, C)` mean and biased variance over the positions of `x`, of rank 3 or more."""
    return averaged_moments(x, axis, partial(ops.mean, axis=position_axes(x, axis)))


def averaged_moments(
    x: Tensor, axis: int, average: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The mean and variance under `average`, which reduces a tensor like `x` to `(N, C)`."""
    # A long float32 sum drifts when the mean is large, so the first estimate is corrected.
    rough = average(ops.stop_gradient(x))
    mean = rough + average(x - spread(rough, x, axis))
    return mean, average(ops.square(x - spread(mean, x, axis)))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    """`x * scale + shift` for an `(N, C)` scale and shift, in ops that every export reads."""
    return x * spread(scale, x, axis) + spread(shift, x, axis)

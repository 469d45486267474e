"""JAX. Under `keras.distribution` arrays are global, so sums need no step across replicas.

Traced code does not raise: a debug callback could, but would copy to the host and break export.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread
from keras_sbn.ops.backends import portable
from keras_sbn.ops.backends.portable import Branch

# Up to this many positions, adding slices is faster than a reduction, which XLA does not fuse.
_FEW_POSITIONS = 32


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def branch(flag: Tensor, usual: Branch, general: Branch, operands: Any) -> Any:
    # Without recomputation, each branch would copy its saved values and zero the other's.
    again = partial(jax.checkpoint, prevent_cse=False)
    return again(lambda values: jax.lax.cond(flag, again(usual), again(general), values))(operands)


def can_loop(x: Tensor) -> bool:
    return isinstance(x.shape[0], int)  # An export with a free batch size has no loop.


def loop(end: Tensor, stride: int, step: Callable[[Any, Any], Any], values: Any) -> Any:
    if is_concrete(end):
        return portable.loop(end, stride, step, values)
    return jax.lax.fori_loop(0, -(-end // stride), lambda i, v: step(i * stride, v), values)


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return jax.ops.segment_sum(rows, ids, size, mode="drop")


def _is_short(x: Tensor, axis: int) -> bool:
    size = math.prod(x.shape[position] for position in position_axes(x, axis))
    return isinstance(size, int) and 0 < size <= _FEW_POSITIONS


def _mean(x: Tensor, axis: int) -> Tensor:
    if _is_short(x, axis):
        for position in reversed(position_axes(x, axis)):
            size = x.shape[position]
            slices = (jax.lax.index_in_dim(x, i, position, keepdims=False) for i in range(size))
            x = reduce(operator.add, slices) / size
        return x
    # XLA sums in a tree, so this needs no correction. An axis at a time is twice as fast on a
    # CPU, and the change of sign stops XLA from merging the sums again.
    divisor = 1
    for position in reversed(position_axes(x, axis)):
        divisor *= -x.shape[position]
        x = -x.sum(position)
    return x / divisor


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def position_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    mean = _mean(x, axis)
    return mean, _mean((x - spread(mean, x, axis)) ** 2, axis)


@position_moments.defjvp
def _moments_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    # Using `x - mean` again here would make XLA write it to memory.
    (x,), (dx,) = primals, tangents
    positions = position_axes(x, axis)
    mean, variance = position_moments(x, axis)
    d_mean = dx.mean(positions)
    return (mean, variance), (d_mean, 2 * ((x * dx).mean(positions) - mean * d_mean))


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _apply_short(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    return portable.scale_and_shift(x, scale, shift, axis)


@_apply_short.defjvp
def _apply_short_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    (x, scale, _), (dx, d_scale, d_shift) = primals, tangents

    def repeat(values: Tensor) -> Tensor:
        # The backward pass of this adds slices, as `_mean` does.
        values = spread(values, x, axis)
        for position in position_axes(x, axis):
            values = jax.lax.concatenate([values] * x.shape[position], position)
        return values

    dy = dx * spread(scale, x, axis) + x * repeat(d_scale) + repeat(d_shift)
    return _apply_short(*primals, axis), dy


def scale_and_shift_to_train(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    if _is_short(x, axis):
        return _apply_short(x, scale, shift, axis)
    *outer, _ = position_axes(x, axis)

    def widen(values: Tensor) -> Tensor:
        # A broadcast in two steps makes the backward pass sum in two, as `_mean` does.
        values = spread(values, x, axis)
        shape = [x.shape[i] if i in outer else size for i, size in enumerate(values.shape)]
        return -jax.numpy.broadcast_to(-values, shape)

    return x * widen(scale) + widen(shift)

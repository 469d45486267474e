"""JAX. Under `keras.distribution` arrays are global, so sums need no step across replicas."""

from functools import partial
from typing import Any

import jax

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes, spread
from keras_sbn.ops.backends import portable
from keras_sbn.ops.backends.portable import Apply, Branch


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    # A debug callback could raise under jit, but would copy to the host and break export.
    return portable.require(ok, message, value) if is_concrete(ok) else value


def only_if(needed: Tensor, general: Branch, usual: Branch, operands: Any) -> Any:
    if is_concrete(needed):
        return general(operands) if needed else usual(operands)
    # Without recomputation, each branch would fill the other's saved values with zeros.
    branches = (jax.checkpoint(branch, prevent_cse=False) for branch in (general, usual))
    return jax.lax.cond(needed, *branches, operands)


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return jax.ops.segment_sum(rows, ids, size, mode="drop")


def pivoted_sums(rows: Tensor, pivots: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    distance = rows - pivots.at[ids].get(mode="clip", wrap_negative_indices=False)
    return segment_sum(distance, ids, len(pivots)), segment_sum(distance**2, ids, len(pivots))


def _mean(x: Tensor, axis: int) -> Tensor:
    # XLA sums in a tree, so this needs no correction. An axis at a time is twice as fast on a
    # CPU, and the change of sign stops XLA from merging the sums again.
    divisor = 1
    for position in reversed(position_axes(x, axis)):
        divisor *= -x.shape[position]
        x = -x.sum(position)
    return x / divisor


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    mean = _mean(x, axis)
    return mean, _mean((x - spread(mean, x, axis)) ** 2, axis)


@_moments.defjvp
def _moments_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    # Using `x - mean` again here would make XLA write it to memory.
    (x,), (dx,) = primals, tangents
    positions = position_axes(x, axis)
    mean, variance = _moments(x, axis)
    d_mean = dx.mean(positions)
    return (mean, variance), (d_mean, 2 * ((x * dx).mean(positions) - mean * d_mean))


def position_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Apply]:
    *outer, _ = position_axes(x, axis)

    def widen(values: Tensor) -> Tensor:
        # A broadcast in two steps makes the backward pass sum in two, as `_mean` does.
        values = spread(values, x, axis)
        shape = [x.shape[i] if i in outer else size for i, size in enumerate(values.shape)]
        return -jax.numpy.broadcast_to(-values, shape)

    mean, variance = _moments(x, axis)
    return mean, variance, lambda scale, shift: x * widen(scale) + widen(shift)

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


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sums(x: Tensor, pivot: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    # XLA on a CPU writes out a difference that has two users, so each use spells its own.
    positions, pivot = position_axes(x, axis), spread(pivot, x, axis)
    return (x - pivot).sum(positions), ((pivot - x) ** 2).sum(positions)


@_sums.defjvp
def _sums_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    (x, pivot), (dx, _) = primals, tangents
    positions = position_axes(x, axis)
    d_total = dx.sum(positions)
    return _sums(x, pivot, axis), (d_total, 2 * ((x * dx).sum(positions) - pivot * d_total))


def pivoted_sums(x: Tensor, pivot: Tensor, axis: int) -> tuple[Tensor, Tensor, Apply]:
    return *_sums(x, pivot, axis), partial(portable.scale_and_shift, x, axis=axis)

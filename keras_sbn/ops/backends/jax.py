"""JAX. Under `keras.distribution` arrays are global, so sums need no step across replicas."""

import jax

from keras_sbn.ops import Tensor
from keras_sbn.ops.backends import portable


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    # A debug callback could raise under jit, but would copy to the host and break export.
    return portable.require(ok, message, value) if is_concrete(ok) else value


def only_if(needed, general, usual):
    if is_concrete(needed):
        return general() if needed else usual()
    return jax.lax.cond(needed, general, usual)


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return jax.ops.segment_sum(rows, ids, size, mode="drop")

"""The primitives of `backends.portable`, or the active backend's own where it has them."""

import importlib
from collections.abc import Callable
from typing import TypeVar

import keras

from keras_sbn.ops.backends import portable

_Function = TypeVar("_Function", bound=Callable)

_name = keras.backend.backend()
_native = (
    importlib.import_module(f"keras_sbn.ops.backends.{_name}")
    if _name in ("jax", "tensorflow", "torch")
    else portable
)


def _best(function: _Function) -> _Function:
    return getattr(_native, function.__name__, function)


is_concrete = _best(portable.is_concrete)
require = _best(portable.require)
only_if = _best(portable.only_if)
sum_over_replicas = _best(portable.sum_over_replicas)
on_all_replicas = _best(portable.on_all_replicas)
surely_within = _best(portable.surely_within)
cast = _best(portable.cast)
ones_like = _best(portable.ones_like)
snapshot = _best(portable.snapshot)
where = _best(portable.where)
all_true = _best(portable.all_true)
sqrt = _best(portable.sqrt)
stop_gradient = _best(portable.stop_gradient)
finite_rows = _best(portable.finite_rows)
gather = _best(portable.gather)
segment_sum = _best(portable.segment_sum)
pivoted_sums = _best(portable.pivoted_sums)
position_moments = _best(portable.position_moments)
scale_and_shift = _best(portable.scale_and_shift)

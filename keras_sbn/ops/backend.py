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
snapshot = _best(portable.snapshot)
where = _best(portable.where)
all_true = _best(portable.all_true)
rsqrt = _best(portable.rsqrt)
stop_gradient = _best(portable.stop_gradient)
finite_rows = _best(portable.finite_rows)
gather = _best(portable.gather)
segment_sum = _best(portable.segment_sum)
position_moments = _best(portable.position_moments)
scale_and_shift = _best(portable.scale_and_shift)

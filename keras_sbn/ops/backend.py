"""The primitives of `backends.portable`, or the active backend's own where it has them."""

import importlib
from collections.abc import Callable
from typing import TypeVar

import keras

from keras_sbn.ops import Tensor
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
assert_in_graph = _best(portable.assert_in_graph)
branch = _best(portable.branch)
can_loop = _best(portable.can_loop)
loop = _best(portable.loop)
sum_over_replicas = _best(portable.sum_over_replicas)
is_alone = _best(portable.is_alone)
peek = _best(portable.peek)
read = _best(portable.read)
hold = _best(portable.hold)
place = _best(portable.place)
gather = _best(portable.gather)
segment_sum = _best(portable.segment_sum)
last_rows = _best(portable.last_rows)
assign_rows = _best(portable.assign_rows)
position_moments = _best(portable.position_moments)
scale_and_shift = _best(portable.scale_and_shift)
# The same at rank 3 or more, with a gradient that suits the backend's compiler.
scale_and_shift_to_train = getattr(_native, "scale_and_shift_to_train", scale_and_shift)
# None where the compiler fuses the plain operations just as well.
normalize_blocks = getattr(_native, "normalize_blocks", None)

# Eager torch pays for Keras's dispatch at every step, which costs more than these small ops do.
cast = _best(keras.ops.cast)
ones_like = _best(keras.ops.ones_like)
where = _best(keras.ops.where)
all_true = getattr(_native, "all_true", keras.ops.all)
maximum = _best(keras.ops.maximum)
minimum = _best(keras.ops.minimum)
sqrt = _best(keras.ops.sqrt)
stop_gradient = _best(keras.ops.stop_gradient)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    """Returns `value`; raises `message` unless `ok`, wherever the backend is able to raise."""
    if not is_concrete(ok):
        return assert_in_graph(ok, message, value)
    if not ok:
        raise ValueError(message)
    return value


def on_all_replicas(flag: Tensor | bool) -> Tensor | bool:
    """Whether a scalar flag is set on every replica."""
    if is_alone(flag):
        return flag
    return sum_over_replicas([1 - keras.ops.cast(flag, "float32")])[0] <= 0


def snapshot(variable: keras.Variable, dtype: str) -> Tensor:
    """The variable's value now, which a later assignment does not reach."""
    return read(variable, dtype) if variable.trainable else hold(read(variable, dtype))

"""Runs a function of a model's as fast as `predict` runs the model."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_sbn.runtime.host import map_arrays, to_host
from keras_sbn.runtime.streaming import local_inference, to_tensor


def is_compiled(model: keras.Model) -> bool:
    """Whether `compiled_inference` compiles, so that each new shape has a cost."""
    return keras.backend.backend() in ("jax", "tensorflow") and not model.run_eagerly


def compiled_inference(
    model: keras.Model, function: Callable[..., Any], static_shapes: bool = False
) -> Callable[..., Any]:
    """`function` from nests of NumPy arrays to nests of them, compiled for each shape.

    `function` may call `model` and its layers, and must change no weight. It reads the weights as
    they are at each call, also after a resize or new weights. No gradient is recorded, and no other
    process takes part. On torch, and with `run_eagerly`, it runs eagerly. Without `static_shapes`,
    TensorFlow leaves free the sizes that it has seen change.
    """
    compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def run(*arguments: Any) -> Any:
        with local_inference(model):
            if not is_compiled(model):
                return map_arrays(to_host, function(*map_arrays(to_tensor, arguments)))
            variables = [*model.variables, *model.metrics_variables]
            key = tuple((id(variable), variable.shape) for variable in variables)
            if key not in compiled:
                compiled.clear()
                if keras.backend.backend() == "jax":
                    compiled[key] = _for_jax(function, variables)
                else:
                    compiled[key] = _for_tensorflow(function, static_shapes)
            return map_arrays(np.asarray, compiled[key](*map_arrays(_narrowed, arguments)))

    return run


def _narrowed(x: np.ndarray) -> np.ndarray:
    return x.astype(keras.config.floatx(), copy=False) if x.dtype.kind == "f" else x


def _for_jax(function: Callable[..., Any], variables: list[keras.Variable]) -> Callable[..., Any]:
    import jax

    @jax.jit
    def stateless(values: list[Any], arguments: tuple[Any, ...]) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*arguments)

    return lambda *arguments: stateless([variable.value for variable in variables], arguments)


def _for_tensorflow(function: Callable[..., Any], static_shapes: bool) -> Callable[..., Any]:
    import tensorflow as tf

    graph = tf.function(function, reduce_retracing=not static_shapes)
    return lambda *arguments: graph(*map_arrays(tf.convert_to_tensor, arguments))

"""A keras-hub task's preprocessor, which only its own `fit`, `evaluate` and `predict` apply."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import KerasTensor, layers

from keras_sbn.graph.finding import describe
from keras_sbn.graph.steps import Graph, Step


def add_preprocessing(graph: Graph, model: keras.Model, copy: Callable[[Any], Any]) -> None:
    """Puts the preprocessor of `model`, if it has one, at the start of its `graph`."""
    preprocessor = getattr(model, "preprocessor", None)
    if preprocessor is None or not hasattr(model, "preprocess_samples"):
        return
    stack = _as_layers(preprocessor)
    if stack is None or not isinstance(graph.inputs, KerasTensor) or graph.inputs.ndim != 4:
        name = describe(preprocessor) if hasattr(preprocessor, "name") else repr(preprocessor)
        raise ValueError(
            f"The preprocessor {name} of {describe(model)} cannot become a part of the new model. "
            "Set `model.preprocessor = None`, and apply it to the data yourself."
        )
    if not stack:
        return
    x = graph.inputs
    shape = list(x.shape)
    for i, layer in enumerate(stack):
        stack[i] = copy(layer)
        # An older keras-hub has a subclass of its own.
        if isinstance(layer, layers.Resizing) and type(layer).__module__.startswith("keras"):
            stack[i] = _resize_like(layer)
            first = 2 if layer.data_format == "channels_first" else 1
            shape[first : first + 2] = None, None
    graph.inputs = keras.Input(batch_shape=shape, name=x.name)
    edges = [graph.inputs, *(KerasTensor(()) for _ in stack[1:]), x]
    graph.steps[:0] = [Step(op, (edges[i],), {}, [edges[i + 1]]) for i, op in enumerate(stack)]


def _resize_like(layer: layers.Resizing) -> Callable[[KerasTensor], KerasTensor]:
    """On Keras 3.15 the layer's default of `training=True` would reach the norms behind it."""
    names = inspect.signature(keras.ops.image.resize).parameters
    settings = {name: value for name, value in layer.get_config().items() if name in names}
    return lambda x: keras.ops.image.resize(x, (layer.height, layer.width), **settings)


def _as_layers(preprocessor: Any) -> list[Any] | None:
    """Layers that do the same on any backend, or None if it may change the labels too."""
    if not isinstance(preprocessor, layers.Layer):
        return None
    method = type(preprocessor).call.__qualname__
    if method == "ImageClassifierPreprocessor.call":
        converter = preprocessor.image_converter
        return [] if converter is None else _as_layers(converter)
    if method == "ImageConverter.call":
        rescaling = layers.Rescaling(
            1.0 if preprocessor.scale is None else preprocessor.scale,
            0.0 if preprocessor.offset is None else preprocessor.offset,
            dtype=preprocessor.dtype_policy,
            name=preprocessor.name,
        )
        return [preprocessor.resizing, rescaling] if preprocessor.image_size else [rescaling]
    return None if "y" in inspect.signature(preprocessor.call).parameters else [preprocessor]

"""A model's weights as NumPy arrays, under keys that are the same wherever it is built.

`variable.path` will not do as a key: it holds names that Keras counts up within a process, and
two weights can share one.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sbn.federated.hidden_state import Buffer, buffers
from keras_sbn.graph.finding import sublayers
from keras_sbn.runtime.host import assign_all

Arrays: TypeAlias = dict[str, np.ndarray]


class Weights:
    """The weights of `model`, keyed as "3.Dense.0": the first of the fourth layer that has any.

    Attributes:
        variables: Each key's variable, in the order of `model.weights`.
        layers: Each key's layer.
        buffers: The keys, such as "buffer.0", of wrapped torch modules' buffers. Keras saves those
            but leaves them out of `model.weights`. They come last in `variables`.
    """

    def __init__(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
        if not model.built or not model.weights:
            raise ValueError(
                f"`model` must be built and have weights, but '{model.name}' is not or has none. "
                "Start it with a `keras.Input`, or call it on a batch."
            )
        owners: dict[int, keras.Layer] = {}
        for layer in [model, *sublayers(model)]:
            inner = {id(w) for part in sublayers(layer) for w in part.weights}
            owners = {id(w): layer for w in layer.weights if id(w) not in inner} | owners

        self.variables: dict[str, keras.Variable | Buffer] = {}
        self.layers: dict[str, keras.Layer] = {}
        places: dict[int, list[int]] = {}
        for variable in model.weights:
            layer = owners[id(variable)]
            place = places.setdefault(id(layer), [len(places), 0])
            key = f"{place[0]}.{type(layer).__name__}.{place[1]}"
            place[1] += 1
            self.variables[key], self.layers[key] = variable, layer
        self.buffers: list[str] = []
        for layer in sublayers(model):
            for buffer in buffers(layer):
                self.buffers.append(key := f"buffer.{len(self.buffers)}")
                self.variables[key], self.layers[key] = buffer, layer
        self._adapted = [
            layer
            for layer in dict.fromkeys(self.layers.values())
            if isinstance(layer, keras.layers.Normalization)
        ]

    def read(self, keys: Iterable[str] | None = None) -> Arrays:
        keys = self.variables if keys is None else keys
        return {key: to_array(self.variables[key]) for key in keys}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        assign_all((self.variables[key], value) for key, value in arrays.items())
        for layer in self._adapted:  # it computes with copies of its weights
            layer.finalize_state()


def to_array(variable: keras.Variable | Buffer) -> np.ndarray:
    """A copy on the host. NumPy's files and Flower's messages cannot hold bfloat16."""
    dtype = "float32" if variable.dtype == "bfloat16" else variable.dtype
    return np.array(keras.ops.convert_to_numpy(variable.value), dtype)


def mismatch(arrays: Mapping[str, np.ndarray], expected: Mapping[str, Any]) -> str | None:
    """How `arrays` differ from `expected`, arrays or variables, in keys or shapes, if they do."""
    if missing := [key for key in expected if key not in arrays]:
        return f"{len(missing)} weights are missing, first '{missing[0]}'"
    if extra := [key for key in arrays if key not in expected]:
        return f"{len(extra)} weights are unexpected, first {extra[0]!r:.80}"
    for key, value in expected.items():
        if arrays[key].shape != tuple(value.shape):
            return f"weight '{key}' has shape {arrays[key].shape}, not {tuple(value.shape)}"
    return None


def non_finite(arrays: Mapping[str, np.ndarray]) -> str | None:
    """Which of `arrays` holds NaN or inf, if any does."""
    for key, value in arrays.items():
        if not np.isfinite(value).all():
            return f"weight '{key}' holds NaN or inf"
    return None

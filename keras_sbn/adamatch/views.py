"""A view is any layer or function from a batch to an augmented batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_sbn.layers import RandomShift, SignalAugmentation, StrongAugmentation


def default_view(name: str, rank: int, seed: int | None) -> keras.Layer:
    """The "weak" or "strong" view of signals if a batch has three axes, and otherwise of images."""
    options: dict[str, Any] = {"seed": seed, "dtype": "float32"}
    if rank != 3:
        return RandomShift(**options) if name == "weak" else StrongAugmentation(**options)
    if name == "weak":
        options |= {"shift": 0.1, "gain": 0, "noise": 0, "mask": 0}
    return SignalAugmentation(**options)


def make_view(view: Callable[..., Any], images: Any) -> Any:
    """Applies a layer, in training mode, or a plain function."""
    if isinstance(view, keras.Layer) and "training" in inspect.signature(view.call).parameters:
        return view(images, training=True)
    return view(images)


def sources_of_noise(view: Any) -> list[Any]:
    """The weightless layers and seed generators that a function names.

    On JAX a model must hold them, or their seeds stand still and every step repeats one draw.
    """
    if isinstance(view, functools.partial):
        found = [view.func, *view.args, *view.keywords.values(), *sources_of_noise(view.func)]
    elif inspect.isfunction(view):
        names = inspect.getclosurevars(view)
        found = [*names.nonlocals.values(), *names.globals.values()]
    else:
        return []
    found += [item for group in found if isinstance(group, list | tuple) for item in group]
    return [
        item
        for item in found
        if isinstance(item, keras.random.SeedGenerator)
        or (isinstance(item, keras.Layer) and not item.weights)
    ]


class KerasCvView:
    """Runs a layer of keras-cv on the host as a TensorFlow graph, 70 times as fast as eagerly.

    It is no layer itself, so a model that holds it does not take over the layer's seeds.
    """

    def __init__(self, layer: Any) -> None:
        import tensorflow as tf

        self.layer = layer
        self._graph = tf.function(lambda images: layer(images), reduce_retracing=True)

    def __call__(self, images: Any) -> np.ndarray:
        if not isinstance(images, np.ndarray):
            raise ValueError(
                f"keras-cv's {type(self.layer).__name__} cannot run inside a training step. Pass "
                "`fit` a `DomainBatches`, which applies it, or apply it in your own data set."
            )
        import tensorflow as tf

        # On a GPU its many small kernels would compete with the training step.
        with tf.device("CPU:0"):
            return self._graph(images).numpy()


def wrap_keras_cv(view: Any) -> Any:
    """`view`, in a `KerasCvView` if it comes from keras-cv."""
    is_theirs = any(kind.__module__.startswith("keras_cv.") for kind in type(view).__mro__)
    return KerasCvView(view) if is_theirs else view

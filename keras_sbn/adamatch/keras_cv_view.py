"""keras-cv's augmentation layers, which are TensorFlow code whatever the backend."""

from typing import Any

import numpy as np


class KerasCvView:
    """Runs such a layer on the host as a TensorFlow graph; eagerly it is some 70 times slower.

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

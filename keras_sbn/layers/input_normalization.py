"""The layer that `ContextModel(input_axis=...)` puts in front of a network."""

from typing import Any

import keras
import numpy as np

from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.runtime.host import assign, to_host


@keras.saving.register_keras_serializable(package="keras_sbn")
class InputNormalization(SupervisedBatchNormalization):
    """An SBN layer that starts as the identity, and keeps its input on the scale that it came in.

    Gamma and beta are never trained. They are the deviation and the mean of the training data, so
    a network that was trained without this layer is still given values of the size that it knows.
    """

    # A power of two, so that the first variance and epsilon sum to exactly 1. It is far below
    # Keras's, since raw signals are often far smaller than activations.
    def __init__(self, num_contexts: int, epsilon: float = 2.0**-20, **kwargs: Any) -> None:
        start = keras.initializers.Constant(1 - epsilon)
        defaults = {"prior_scaling": False, "moving_variance_initializer": start}
        super().__init__(num_contexts, epsilon=epsilon, **defaults | kwargs)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        return super().add_weight(*args, **kwargs | {"trainable": False})

    @property
    def has_units(self) -> bool:
        """Whether `set_units` has been called."""
        return bool((to_host(self.gamma) != 1).any() or to_host(self.beta).any())

    def set_units(self, mean: np.ndarray, variance: np.ndarray) -> None:
        """Makes these the statistics that stand for the identity. No context's outputs change."""
        spread = variance + self.epsilon
        old = to_host(self.moving_variance).astype("float64") + self.epsilon
        assign(self.moving_mean, to_host(self.moving_mean) + mean * np.sqrt(old))
        assign(self.moving_variance, (old * spread - self.epsilon).clip(min=0))
        assign(self.gamma, np.sqrt(spread))
        assign(self.beta, mean)

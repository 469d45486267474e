"""Learned positions for the vision transformer."""

from typing import Any

import keras

from keras_sbn.ops import Tensor


@keras.saving.register_keras_serializable(package="keras_sbn")
class PositionEmbedding(keras.layers.Layer):
    """Adds one learned vector a position to tokens of shape `(batch, positions, channels)`."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.embeddings = self.add_weight(
            name="embeddings", shape=input_shape[1:], initializer="random_uniform"
        )

    def call(self, inputs: Tensor) -> Tensor:
        return keras.ops.add(inputs, self.embeddings)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

"""What the augmentation layers share."""

from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor, backend


class Augmentation(keras.Layer):
    """Changes a batch in training, in float32, and passes it on at inference."""

    takes, rank = "images", 4

    def __init__(self, seed: int | None, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if data_format not in (None, "channels_last", "channels_first"):
            raise ValueError(
                '`data_format` must be "channels_last", "channels_first" or None. '
                f"Received: data_format={data_format!r}"
            )
        self.seed = seed
        self.data_format = data_format or keras.config.image_data_format()
        self.generator = keras.random.SeedGenerator(seed)

    def augment(self, rows: Tensor, /) -> Tensor:
        """The change itself, on channels-last float32 rows."""
        raise NotImplementedError

    def call(self, inputs: Tensor, training: bool | None = True) -> Tensor:
        self.compute_output_shape(inputs.shape)
        rows = backend.place(backend.cast(inputs, "float32"))
        if training and self.data_format == "channels_first":
            rows = ops.moveaxis(self.augment(ops.moveaxis(rows, 1, -1)), -1, 1)
        elif training:
            rows = self.augment(rows)
        return backend.cast(rows, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        channels = 1 if self.data_format == "channels_first" else -1
        if len(input_shape) != self.rank or input_shape[channels] is None:
            raise ValueError(
                f"Layer '{self.name}' takes a batch of {self.takes}, of rank {self.rank} and with "
                f"a known number of channels. Received: inputs.shape={tuple(input_shape)}"
            )
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed, "data_format": self.data_format}

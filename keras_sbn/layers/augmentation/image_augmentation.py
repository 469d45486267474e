"""What the augmentation layers share."""

from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor, backend


class ImageAugmentation(keras.Layer):
    """Changes a batch of images in training, in float32, and passes it on at inference."""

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

    def augment(self, images: Tensor) -> Tensor:
        """The change itself, on channels-last float32 images."""
        raise NotImplementedError

    def call(self, inputs: Tensor, training: bool | None = True) -> Tensor:
        self.compute_output_shape(inputs.shape)
        images = backend.place(backend.cast(inputs, "float32"))
        if training and self.data_format == "channels_first":
            images = ops.moveaxis(self.augment(ops.moveaxis(images, 1, 3)), 3, 1)
        elif training:
            images = self.augment(images)
        return backend.cast(images, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        channels = 1 if self.data_format == "channels_first" else -1
        if len(input_shape) != 4 or input_shape[channels] is None:
            raise ValueError(
                f"Layer '{self.name}' takes a batch of images, of rank 4 and with a known number "
                f"of channels. Received: inputs.shape={tuple(input_shape)}"
            )
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed, "data_format": self.data_format}

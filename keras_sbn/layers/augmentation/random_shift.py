"""AdaMatch's weak view."""

from typing import Any

import keras
from keras import ops

from keras_sbn.arguments import check_count
from keras_sbn.layers.augmentation.image_augmentation import ImageAugmentation
from keras_sbn.layers.augmentation.operations import shift
from keras_sbn.ops import Tensor


@keras.saving.register_keras_serializable(package="keras_sbn")
class RandomShift(ImageAugmentation):
    """In training, moves each image by whole pixels and fills the gap by reflection.

    Args:
        max_shift: The largest shift along each axis, in pixels.
        seed: Makes the draws repeatable.
        data_format: "channels_last" or "channels_first"; by default Keras's.

    Call arguments:
        inputs: A batch of images, of rank 4.
        training: Whether to change the images. It is True in a direct call, and False in `predict`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import RandomShift

        images = np.random.uniform(0, 255, (4, 16, 16, 3))
        assert RandomShift(max_shift=2)(images).shape == images.shape
        ```

    Reference:
        - [Berthelot et al., 2021](https://arxiv.org/abs/2106.04732), as AdaMatch's weak view
    """

    def __init__(
        self,
        max_shift: int = 4,
        *,
        seed: int | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, data_format, **kwargs)
        self.max_shift = check_count("max_shift", max_shift)

    def augment(self, images: Tensor) -> Tensor:
        shape = (2, ops.shape(images)[0])
        by = keras.random.randint(shape, -self.max_shift, self.max_shift + 1, seed=self.generator)
        return shift(images, by[0], by[1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "max_shift": self.max_shift}

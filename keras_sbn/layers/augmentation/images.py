"""AdaMatch's weak and strong view of images."""

from typing import Any

import keras
from keras import ops

from keras_sbn.arguments import check_count, check_number
from keras_sbn.layers.augmentation.base import Augmentation
from keras_sbn.layers.augmentation.operations import NUM_DRAWS, shift, strong_view
from keras_sbn.ops import Tensor

_OPERATIONS = ("geometry", "clutter", "blur", "color", "invert", "cutout")


@keras.saving.register_keras_serializable(package="keras_sbn")
class RandomShift(Augmentation):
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


@keras.saving.register_keras_serializable(package="keras_sbn")
class StrongAugmentation(Augmentation):
    """In training, distorts each image by its own draw of operations and strengths.

    Each operation's argument is its chance. Set it to 0 where the operation changes the label,
    as `color` and `invert` do for traffic lights.

    Args:
        geometry: Rotation up to 15 degrees, shear, zoom along each axis, and a shift. No flips.
        clutter: Keeps the central 45 to 80% of the width, and fills the sides from other images of
            the batch.
        blur: Blurring or sharpening.
        color: Saturation, contrast, brightness, tint and uneven lighting.
        invert: The negative.
        cutout: A patch of up to 40% of each side is painted over.
        value_range: The values of black and white. None takes the batch's lowest and highest.
        seed: Makes the draws repeatable.
        data_format: "channels_last" or "channels_first"; by default Keras's.

    Call arguments:
        inputs: A batch of images, of rank 4.
        training: Whether to change the images. It is True in a direct call, and False in `predict`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import StrongAugmentation

        view = StrongAugmentation(color=0, invert=0, value_range=(0, 255))
        images = np.random.uniform(0, 255, (4, 16, 16, 3))
        assert view(images).shape == images.shape
        ```

    Reference:
        - [Berthelot et al., 2021](https://arxiv.org/abs/2106.04732). This fixed view stands in
          for the learned one of AdaMatch's official code.
    """

    def __init__(
        self,
        *,
        geometry: float = 0.9,
        clutter: float = 0.5,
        blur: float = 0.6,
        color: float = 0.8,
        invert: float = 0.5,
        cutout: float = 0.5,
        value_range: tuple[float, float] | None = None,
        seed: int | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, data_format, **kwargs)
        rates = (geometry, clutter, blur, color, invert, cutout)
        for name, rate in zip(_OPERATIONS, rates, strict=True):
            setattr(self, name, check_number(name, rate, 1))
        self.value_range = None if value_range is None else _check_range(value_range)

    def augment(self, images: Tensor) -> Tensor:
        low, high = self.value_range or (ops.min(images), ops.max(images))
        span = high - low
        uniform = keras.random.uniform(
            (ops.shape(images)[0], NUM_DRAWS), dtype="float32", seed=self.generator
        )
        unit = (images - low) / ops.maximum(span, 1e-30)
        return low + span * strong_view(unit, uniform, self._rates())

    def _rates(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _OPERATIONS}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._rates(), "value_range": self.value_range}


def _check_range(value_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = 0.0
    if not low < high:
        raise ValueError(
            "`value_range` must be two increasing numbers, such as (0, 255), or None. "
            f"Received: value_range={value_range!r}"
        )
    return low, high

"""AdaMatch's strong view. It stands in for the learned augmentation of the official code."""

from numbers import Real
from typing import Any

import keras
from keras import ops

from keras_sbn.layers.augmentation.image_augmentation import ImageAugmentation
from keras_sbn.layers.augmentation.operations import NUM_DRAWS, strong_view
from keras_sbn.ops import Tensor

_OPERATIONS = ("geometry", "clutter", "blur", "color", "invert", "cutout")


@keras.saving.register_keras_serializable(package="keras_sbn")
class StrongAugmentation(ImageAugmentation):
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
            if not (isinstance(rate, Real) and 0 <= rate <= 1):
                raise ValueError(f"`{name}` must be a chance, 0 to 1. Received: {name}={rate!r}")
            setattr(self, name, float(rate))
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

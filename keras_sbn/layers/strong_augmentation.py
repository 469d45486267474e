"""AdaMatch's strong view. It stands in for the learned augmentation of the official code."""

from numbers import Real
from typing import Any

import keras
from keras import ops

from keras_sbn.layers.image_augmentation import ImageAugmentation
from keras_sbn.ops import Tensor
from keras_sbn.ops.augmentation import NUM_DRAWS, strong_view

_OPERATIONS = ("geometry", "clutter", "blur", "color", "invert", "cutout")


@keras.saving.register_keras_serializable(package="keras_sbn")
class StrongAugmentation(ImageAugmentation):
    """In training, distorts each image by its own draw of operations and strengths.

    Each operation's argument is its chance. Set it to 0 where the operation changes the label.

    Args:
        geometry: Rotation up to 15 degrees, shear, zoom along each axis, and a shift. No flips.
        clutter: The left and right margins give way to other images of the batch.
        blur: Blurring or sharpening.
        color: Saturation, contrast, brightness, tint and uneven lighting.
        invert: The negative.
        cutout: A patch of up to 40% of each side is painted over.
        value_range: The values of black and white. None takes the batch's lowest and highest.
        seed: Makes the draws repeatable.
        data_format: "channels_last" or "channels_first"; by default Keras's.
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

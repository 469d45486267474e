"""AdaMatch's weak and strong view of signals."""

from typing import Any

import keras
from keras import ops

from keras_sbn.arguments import check_number
from keras_sbn.layers.augmentation.base import Augmentation
from keras_sbn.layers.augmentation.operations import shift
from keras_sbn.ops import Tensor, backend


@keras.saving.register_keras_serializable(package="keras_sbn")
class SignalAugmentation(Augmentation):
    """In training, shifts, scales, disturbs and masks each signal by its own draws.

    The defaults are a strong view. Every change is relative to the signal, so its units and offset
    do not matter. Set an argument to 0 where that change would alter the label.

    Args:
        shift: The largest shift in time, as a share of the length. The gap is filled by reflection.
        gain: The deviation of the logarithm of each channel's gain, about the batch's mean.
        noise: The deviation of added noise, as a share of that channel's deviation in that row.
        mask: The longest stretch that is replaced by the row's mean, as a share of the length.
        seed: Makes the draws repeatable.
        data_format: "channels_last" or "channels_first"; by default Keras's.

    Call arguments:
        inputs: A batch of signals, `(rows, time, channels)`.
        training: Whether to change them. It is True in a direct call, and False in `predict`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import SignalAugmentation

        signals = np.random.normal(size=(4, 24, 8))
        assert SignalAugmentation(gain=0)(signals).shape == signals.shape
        ```

    Reference:
        - [Berthelot et al., 2021](https://arxiv.org/abs/2106.04732), for what a view is
    """

    takes, rank = "signals", 3

    def __init__(
        self,
        *,
        shift: float = 0.25,
        gain: float = 0.3,
        noise: float = 0.3,
        mask: float = 0.3,
        seed: int | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, data_format, **kwargs)
        self.shift, self.mask = check_number("shift", shift, 1), check_number("mask", mask, 1)
        self.gain, self.noise = check_number("gain", gain), check_number("noise", noise)

    def augment(self, rows: Tensor) -> Tensor:
        count, length, channels = ops.shape(rows)
        steps = ops.cast(length, "float32")
        draws = keras.random.uniform((3, count), dtype="float32", seed=self.generator)
        by = backend.cast(ops.round((2 * draws[0] - 1) * self.shift * steps), "int32")
        rows = shift(rows[:, None], 0 * by, by)[:, 0]

        # The first step's draws are the gains', and the others are the noise.
        shape = (count, length + 1, channels)
        normal = keras.random.normal(shape, dtype="float32", seed=self.generator)
        centre = ops.mean(rows, axis=(0, 1))
        rows = centre + (rows - centre) * ops.exp(self.gain * normal[:, :1])
        rows = rows + self.noise * ops.std(rows, axis=1, keepdims=True) * normal[:, 1:]

        time = (ops.arange(length, dtype="float32") + 0.5) / steps
        masked = ops.abs(time - draws[1][:, None]) < self.mask * draws[2][:, None] / 2
        return backend.where(masked[..., None], ops.mean(rows, axis=1, keepdims=True), rows)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("shift", "gain", "noise", "mask")}
        return {**super().get_config(), **own}

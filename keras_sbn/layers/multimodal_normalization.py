"""What `ModeNormalization` and `MixtureNormalization` share: all but how they standardize."""

from numbers import Integral
from typing import Any

import keras
from keras import ops

from keras_sbn.layers.affine_normalization import AffineNormalization
from keras_sbn.layers.sbn import recomputation
from keras_sbn.ops import Tensor, backend


class MultimodalNormalization(AffineNormalization):
    """Private base class: masks, the channel axis and the affine."""

    _first_gamma = 1.0

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.epsilon == 0:  # A component may have no spread.
            raise ValueError(f"`epsilon` must be positive. Received: epsilon={self.epsilon}")

    def _build_components(self, channels: int) -> None:
        """Adds the subclass's weights."""
        raise NotImplementedError

    def _standardize(self, x: Tensor, mask: Tensor | None, training: bool) -> Tensor:
        """The output before the affine. Channels are last in `x`, and of size 1 in `mask`."""
        raise NotImplementedError

    def build(self, input_shape: tuple[Any, ...]) -> None:
        channels = self.compute_output_shape(input_shape)[self.axis]
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={self.axis: channels})
        self._add_affine((channels,), self._first_gamma)
        self._build_components(channels)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        inputs = backend.place(backend.cast(inputs, self._precision))
        last = self.axis in (-1, len(inputs.shape) - 1)
        x = inputs if last else ops.moveaxis(inputs, self.axis, -1)
        if mask is not None:
            if not last or len(mask.shape) != len(x.shape) - 1:
                raise ValueError(
                    f"Layer '{self.name}' takes a mask only with the channels last, and it must "
                    f"have every axis but theirs. Received: axis={self.axis}, "
                    f"mask.shape={tuple(mask.shape)}, inputs.shape={tuple(inputs.shape)}"
                )
            mask = ops.expand_dims(ops.cast(mask, "bool"), -1)
            x = backend.where(mask, x, 0.0)  # a zero weight alone would not keep NaN out
        if training and self.trainable:
            y = recomputation.repeatable(self, x, lambda: self._standardize(x, mask, True))
        else:
            y = self._standardize(x, mask, False)
        if self.scale:
            y = y * self._read(self.gamma)
        if self.center:
            y = y + self._read(self.beta)
        return ops.cast(y if last else ops.moveaxis(y, -1, self.axis), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        rank = len(input_shape)
        if not (-rank < self.axis < rank and isinstance(input_shape[self.axis], Integral)):
            raise ValueError(
                f"Layer '{self.name}' takes one tensor, and `axis` must name an axis of fixed size "
                f"other than the batch's. Received: axis={self.axis}, input_shape={input_shape}"
            )
        return tuple(input_shape)

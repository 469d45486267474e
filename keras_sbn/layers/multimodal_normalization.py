"""What `ModeNormalization` and `MixtureNormalization` share: all but how they standardize."""

import math
from numbers import Integral, Real
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

from keras_sbn.ops import Tensor, backend


class MultimodalNormalization(keras.layers.Layer):
    """Private base class: `BatchNormalization`'s arguments, masks and precision, and its affine."""

    def __init__(
        self,
        *,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        for name, value, ok, rule in (
            ("axis", axis, _is_integer(axis) and axis != 0, "one integer, and not the batch's 0"),
            ("momentum", momentum, isinstance(momentum, Real) and 0 <= momentum <= 1, "0 to 1"),
            ("epsilon", epsilon, isinstance(epsilon, Real) and 0 < epsilon < math.inf, "positive"),
        ):
            if not ok:
                raise ValueError(f"`{name}` must be {rule}. Received: {name}={value!r}")
        self.axis = int(axis)
        self.momentum = float(momentum)
        self.epsilon = float(epsilon)
        self.center = bool(center)
        self.scale = bool(scale)
        self.beta_initializer = initializers.get(beta_initializer)
        self.gamma_initializer = initializers.get(gamma_initializer)
        self.beta_regularizer = regularizers.get(beta_regularizer)
        self.gamma_regularizer = regularizers.get(gamma_regularizer)
        self.beta_constraint = constraints.get(beta_constraint)
        self.gamma_constraint = constraints.get(gamma_constraint)
        self.supports_masking = True
        self.gamma: Any = None
        self.beta: Any = None

    def _build_components(self, channels: int) -> None:
        """Adds the subclass's weights."""
        raise NotImplementedError

    def _standardize(self, x: Tensor, mask: Tensor | None, training: bool) -> Tensor:
        """The output before the affine. Channels are last in `x`, and of size 1 in `mask`."""
        raise NotImplementedError

    def build(self, input_shape: tuple[Any, ...]) -> None:
        channels = self.compute_output_shape(input_shape)[self.axis]
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={self.axis: channels})
        for name, wanted in (("gamma", self.scale), ("beta", self.center)):
            if wanted:
                weight = self.add_weight(
                    name=name,
                    shape=(channels,),
                    initializer=getattr(self, f"{name}_initializer"),
                    regularizer=getattr(self, f"{name}_regularizer"),
                    constraint=getattr(self, f"{name}_constraint"),
                    autocast=False,
                )
                setattr(self, name, weight)
        self._build_components(channels)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        last = self.axis in (-1, len(inputs.shape) - 1)
        x = ops.cast(inputs if last else ops.moveaxis(inputs, self.axis, -1), self._precision)
        if mask is not None:
            if not last or len(mask.shape) != len(x.shape) - 1:
                raise ValueError(
                    f"Layer '{self.name}' takes a mask only with the channels last, and it must "
                    f"have every axis but theirs. Received: axis={self.axis}, "
                    f"mask.shape={tuple(mask.shape)}, inputs.shape={tuple(inputs.shape)}"
                )
            mask = ops.expand_dims(ops.cast(mask, "bool"), -1)
            x = backend.where(mask, x, 0.0)  # a zero weight alone would not keep NaN out
        y = self._standardize(x, mask, bool(training) and self.trainable)
        if self.scale:
            y = y * self._read(self.gamma)
        if self.center:
            y = y + self._read(self.beta)
        return ops.cast(y if last else ops.moveaxis(y, -1, self.axis), self.compute_dtype)

    @property
    def _precision(self) -> str:
        return "float64" if self.variable_dtype == "float64" else "float32"

    def _read(self, weight: keras.Variable) -> Tensor:
        return backend.snapshot(weight, self._precision)

    def _add_state(self, name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            dtype=self._precision,
            trainable=False,
            autocast=False,
        )

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        rank = len(input_shape)
        if not (-rank < self.axis < rank and isinstance(input_shape[self.axis], Integral)):
            raise ValueError(
                f"Layer '{self.name}' takes one tensor, and `axis` must name an axis of fixed size "
                f"other than the batch's. Received: axis={self.axis}, input_shape={input_shape}"
            )
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "axis": self.axis,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
            "beta_initializer": initializers.serialize(self.beta_initializer),
            "gamma_initializer": initializers.serialize(self.gamma_initializer),
            "beta_regularizer": regularizers.serialize(self.beta_regularizer),
            "gamma_regularizer": regularizers.serialize(self.gamma_regularizer),
            "beta_constraint": constraints.serialize(self.beta_constraint),
            "gamma_constraint": constraints.serialize(self.gamma_constraint),
        }


def check_count(name: str, value: Any) -> int:
    """Returns `value` as an int, or raises unless it is a positive integer."""
    if not (_is_integer(value) and value > 0):
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)

"""What this package's normalization layers take over from `BatchNormalization`."""

import math
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import constraints, initializers, regularizers

from keras_sbn.arguments import is_integer
from keras_sbn.ops import Tensor, backend


class AffineNormalization(keras.layers.Layer):
    """Private base class: BN's arguments, its `gamma` and `beta`, and float32 state."""

    def __init__(
        self,
        *,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = None,
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        # Autocasting would round x before its statistics are taken, and float ids with it.
        super().__init__(**{**kwargs, "autocast": False})
        for name, value, ok, rule in (
            ("axis", axis, is_integer(axis) and axis != 0, "one integer, and not the batch's 0"),
            ("momentum", momentum, isinstance(momentum, Real) and 0 <= momentum <= 1, "0 to 1"),
            (
                "epsilon",
                epsilon,
                isinstance(epsilon, Real) and 0 <= epsilon < math.inf,
                "0 or more",
            ),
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

    def _add_affine(self, shape: tuple[Any, ...], first_gamma: np.ndarray | float) -> None:
        """`first_gamma` stands in for a `gamma_initializer` of None."""
        gamma = self.gamma_initializer or initializers.Constant(first_gamma)
        for name, wanted, initializer in (
            ("gamma", self.scale, gamma),
            ("beta", self.center, self.beta_initializer),
        ):
            if wanted:
                weight = self.add_weight(
                    name=name,
                    shape=shape,
                    initializer=initializer,
                    regularizer=getattr(self, f"{name}_regularizer"),
                    constraint=getattr(self, f"{name}_constraint"),
                    autocast=False,
                )
                setattr(self, name, weight)

    @property
    def _precision(self) -> str:
        return "float64" if self.variable_dtype == "float64" else "float32"

    def _read(self, weight: keras.Variable) -> Tensor:
        return backend.snapshot(weight, self._precision)

    def _add_state(
        self, name: str, shape: tuple[Any, ...], initializer: Any, dtype: str | None = None
    ) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            dtype=dtype or self._precision,
            trainable=False,
            autocast=False,
        )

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

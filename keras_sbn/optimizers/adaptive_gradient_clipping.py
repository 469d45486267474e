"""Adaptive gradient clipping (AGC).

Follows Brock et al., "High-performance large-scale image recognition without normalization"
(2021). FedWon (Zhuang and Lyu, 2023) uses it to steady networks that have no BN.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.optimizers.exclusion import Exclusion, group_by_layer
from keras_sbn.optimizers.wrapper import OptimizerWrapper


@keras.saving.register_keras_serializable(package="keras_sbn")
class AdaptiveGradientClipping(OptimizerWrapper):
    """Gives `inner_optimizer`, for each unit with weights w and gradient g,

        g * min(1, threshold * max(norm(w), epsilon) / norm(g))

    A unit is a filter of a convolution, or an output of a dense layer: one index of a weight's last
    axis, or of the last two in `WSDepthwiseConv2D`. A vector, such as a bias, is one unit. An
    optimizer cannot recognize the kernels of Keras's own depthwise and transposed convolutions, so
    their units are indices of the last axis too, though those are not output channels.

    Loss scaling is undone before clipping. Under `tf.distribute` or gradient accumulation, each
    part of the gradient is clipped before the parts are summed. Settings such as `learning_rate`
    and `use_ema` are those of `inner_optimizer`.

    Args:
        inner_optimizer: The optimizer that takes the step, or its name.
        threshold: The largest ratio of a unit's gradient norm to its weight norm.
        epsilon: The floor under the weight norm, which lets weights that start at 0 move.
        exclude: Layers whose gradients are not clipped; the paper leaves the classifier out. A
            name will do, unless several layers have it.
        name: The optimizer's name.

    Example:
        ```python
        import keras
        from keras_sbn import AdaptiveGradientClipping

        head = keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), head])
        model.compile(AdaptiveGradientClipping(keras.optimizers.SGD(0.1), exclude=[head]), "mse")
        ```

    Reference:
        - [Brock et al., 2021](https://arxiv.org/abs/2102.06171)
    """

    # Named here, so that they are not taken for the inner optimizer's.
    threshold: float = 0.1
    epsilon: float = 1e-3

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer | str,
        *,
        threshold: float = 0.1,
        epsilon: float = 1e-3,
        exclude: Sequence[keras.Layer | str] = (),
        name: str | None = None,
    ) -> None:
        super().__init__(inner_optimizer, name)
        for argument, value in (("threshold", threshold), ("epsilon", epsilon)):
            if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
                raise ValueError(
                    f"`{argument}` must be a positive, finite number. "
                    f"Received: {argument}={value!r}"
                )
        if not isinstance(exclude, list | tuple) or not all(
            isinstance(layer, keras.Layer | str) for layer in exclude
        ):
            raise TypeError(
                f"`exclude` must be a list of layers or their names. Received: exclude={exclude!r}"
            )
        self.threshold = float(threshold)
        self.epsilon = float(epsilon)
        self._exclusions = tuple(
            Exclusion(x) if isinstance(x, str) else Exclusion(x.name, x) for x in exclude
        )

    @property
    def exclude(self) -> tuple[str, ...]:
        return tuple(exclusion.name for exclusion in self._exclusions)

    def build(self, variables: Sequence[Any]) -> None:
        groups = group_by_layer(variables)
        owners = [name for name, _ in groups]
        if unknown := [name for name in self.exclude if name not in owners]:
            raise ValueError(
                "`exclude` must name layers that have trainable weights of their own: "
                f"{list(dict.fromkeys(owners))}. Received: {unknown}"
            )
        spared = {i for exclusion in self._exclusions for i in exclusion.find(variables, groups)}
        self._unit_axes = tuple(
            None if i in spared else getattr(variable, "unit_axes", 1)
            for i, variable in enumerate(variables)
        )
        super().build(variables)

    def _transform(self, gradient: Tensor, weight: Tensor, index: int) -> Tensor:
        if (unit_axes := self._unit_axes[index]) is None:
            return gradient
        return clip_by_unit(gradient, weight, self.threshold, self.epsilon, unit_axes)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "threshold": self.threshold,
            "epsilon": self.epsilon,
            "exclude": list(self.exclude),
            "exclude_hints": [exclusion.hint() for exclusion in self._exclusions],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        hints = config.pop("exclude_hints", None)
        optimizer = super().from_config(config, custom_objects)
        optimizer._exclusions = tuple(
            Exclusion(name, **(hints[i] if hints else {}), is_loaded=True)
            for i, name in enumerate(optimizer.exclude)
        )
        return optimizer


def clip_by_unit(
    gradient: Tensor, weight: Tensor, threshold: float, epsilon: float, unit_axes: int = 1
) -> Tensor:
    """Caps each unit's gradient norm at `threshold * max(its weight norm, epsilon)`.

    A unit is one index of the last `unit_axes` axes; a vector or a scalar is one unit.
    """
    dtype = ops.dtype(gradient)
    # Squares overflow in half precision.
    precision = "float64" if dtype == "float64" else "float32"
    gradient, weight = ops.cast(gradient, precision), ops.cast(weight, precision)
    limit = threshold * ops.maximum(_unit_norm(weight, unit_axes), epsilon)
    factor = limit / ops.maximum(_unit_norm(gradient, unit_axes), limit)
    return ops.cast(gradient * factor, dtype)


def _unit_norm(x: Tensor, unit_axes: int) -> Tensor:
    within = tuple(range(len(x.shape) - unit_axes))
    return ops.sqrt(ops.sum(ops.square(x), axis=within or None))

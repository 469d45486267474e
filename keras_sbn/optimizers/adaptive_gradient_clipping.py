"""Adaptive gradient clipping (AGC).

Follows Brock et al., "High-performance large-scale image recognition without normalization"
(2021). FedWon (Zhuang and Lyu, 2023) uses it to steady networks that have no BN.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras

from keras_sbn.ops import Tensor
from keras_sbn.ops.clipping import clip_by_unit
from keras_sbn.optimizers.wrapper import OptimizerWrapper


@keras.saving.register_keras_serializable(package="keras_sbn")
class AdaptiveGradientClipping(OptimizerWrapper):
    """Gives `inner_optimizer`, for each unit with weights w and gradient g,

        g * min(1, threshold * max(norm(w), epsilon) / norm(g))

    A unit is one index of a weight's last axis: a filter of a convolution, or an output of a
    dense layer. A vector, such as a bias, is one unit.

    Args:
        inner_optimizer: The optimizer that takes the step, or its name.
        threshold: The largest ratio of a unit's gradient norm to its weight norm.
        epsilon: The floor under the weight norm, which lets weights that start at 0 move.
        exclude: Layers, or their names, whose gradients are not clipped. The paper leaves
            the classifier out.
        name: The optimizer's name.
    """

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
        self.exclude = tuple(x if isinstance(x, str) else x.name for x in exclude)

    def build(self, variables: Sequence[Any]) -> None:
        # Names, unlike variables, can be saved. A weight's path ends in those of its layer and
        # itself; what comes before depends on how the model was built.
        owners = [getattr(v, "path", v.name).rpartition("/")[0].split("/")[-1] for v in variables]
        if unknown := [name for name in self.exclude if name not in owners]:
            raise ValueError(
                "`exclude` must name layers that have trainable weights of their own: "
                f"{list(dict.fromkeys(owners))}. Received: {unknown}"
            )
        self._clipped = tuple(owner not in self.exclude for owner in owners)
        super().build(variables)

    def _transform(self, gradient: Tensor, weight: Tensor, index: int) -> Tensor:
        if not self._clipped[index]:
            return gradient
        return clip_by_unit(gradient, weight, self.threshold, self.epsilon)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "threshold": self.threshold,
            "epsilon": self.epsilon,
            "exclude": list(self.exclude),
        }

"""What it takes for one Keras optimizer to stand in front of another, and FedProx's use of that."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.runtime import internals

# What `Optimizer.__init__` sets, and a wrapper leaves to the optimizer that it stands for.
_SETTINGS = (
    "weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema", "ema_momentum",
    "ema_overwrite_frequency", "gradient_accumulation_steps",
)  # fmt: skip


class OptimizerWrapper(keras.optimizers.Optimizer):
    """Private base class: passes each gradient through `_transform` to `inner_optimizer`.

    The settings, the step count and the state are those of `inner_optimizer`. Callbacks such as
    `SwapEMAWeights` look through one wrapper only, and under loss scaling this is the second.
    """

    def __init__(self, inner_optimizer: Any, name: str | None = None) -> None:
        if isinstance(inner_optimizer, str):
            inner_optimizer = keras.optimizers.get(inner_optimizer)
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise TypeError(
                "`inner_optimizer` must be a Keras optimizer or the name of one. "
                f"Received: inner_optimizer={inner_optimizer!r}"
            )
        if isinstance(inner_optimizer, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                "`inner_optimizer` must not be a `LossScaleOptimizer`, whose gradients are scaled. "
                f"Put that on the outside: `LossScaleOptimizer({type(self).__name__}(...))`."
            )
        super().__init__(learning_rate=0.0, name=name)
        for setting in _SETTINGS:
            delattr(self, setting)
        self.inner_optimizer = inner_optimizer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "inner_optimizer" not in vars(self):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(self, name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _transform(self, gradient: Tensor, weight: Tensor, index: int) -> Tensor:
        """The gradient to apply to the `index`th variable, whose value is `weight`."""
        raise NotImplementedError

    def build(self, variables: Sequence[Any]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        # The averages and accumulators are the inner optimizer's; a second set would lie unused.
        with (
            internals.patched(self, "use_ema", False),
            internals.patched(self, "gradient_accumulation_steps", None),
        ):
            super().build(list(variables))

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if trainable_variables is not None and not self.built:
            self.build(list(trainable_variables))
        if not self.built:
            raise ValueError("Pass `trainable_variables`, or first call `optimizer.build`.")
        indexed = internals.optimized_variables(self, trainable_variables)
        scale = self.loss_scale_factor

        def transform(gradient: Tensor, index: int, variable: Any) -> Tensor:
            # In float8 training a "gradient" may be the variable's next value.
            if gradient is None or getattr(variable, "overwrite_with_gradient", False):
                return gradient
            # Adding zeros makes an embedding's sparse gradient dense.
            weight = ops.convert_to_tensor(variable)
            if type(gradient).__name__ == "IndexedSlices":
                gradient = ops.add(gradient, ops.zeros_like(weight))
            if scale is None:
                return self._transform(gradient, weight, index)
            return self._transform(gradient / scale, weight, index) * scale

        changed = [transform(g, *pair) for g, pair in zip(grads, indexed, strict=True)]
        self.inner_optimizer.apply(changed, [variable for _, variable in indexed])

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, Any]]) -> Tensor:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        return self.inner_optimizer.variables

    @property
    def iterations(self) -> Tensor:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Tensor:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    @property
    def loss_scale_factor(self) -> float | None:
        return self.inner_optimizer.loss_scale_factor

    @loss_scale_factor.setter
    def loss_scale_factor(self, value: float | None) -> None:
        if hasattr(self, "inner_optimizer"):  # not yet in the base class's constructor
            self.inner_optimizer.loss_scale_factor = value

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.inner_optimizer.set_weights(weights)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"name": self.name, "inner_optimizer": inner}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = config["inner_optimizer"]
        if isinstance(inner, dict):
            inner = keras.optimizers.deserialize(inner, custom_objects)
        return cls(**{**config, "inner_optimizer": inner})


class Proximal(OptimizerWrapper):
    """FedProx (Li et al., 2020): adds the gradient of `mu / 2 * norm(w - anchor)^2`.

    `anchors` has one variable per weight. The class is private, and never saved.
    """

    # Named here, so that they are not taken for the inner optimizer's.
    mu = 0.0
    anchors: Sequence[keras.Variable] = ()

    def __init__(self, inner_optimizer: keras.optimizers.Optimizer, mu: float) -> None:
        super().__init__(inner_optimizer)
        self.mu = mu

    def build(self, variables: Sequence[Any]) -> None:
        self.anchors = [self.add_variable_from_reference(v, "anchor") for v in variables]
        super().build(variables)

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.inner_optimizer.variables, *self.anchors]

    def _transform(self, gradient: Tensor, weight: Tensor, index: int) -> Tensor:
        return gradient + self.mu * ops.subtract(weight, self.anchors[index])

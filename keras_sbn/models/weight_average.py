"""A moving average of another model's weights."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor, backend


class WeightAverage(keras.Layer):
    """One spare for each weight. It holds the average, until `trade` swaps the two.

    An optimizer's `use_ema` would skip the moving statistics, and lose the latest weights when
    `fit` ends, so that a run in two parts would differ from a run in one.
    """

    def __init__(self, weights: Sequence[keras.Variable], **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.spares = [
            add_state(self, f"spare_{index}", weight.shape, 0, weight.dtype)
            for index, weight in enumerate(weights)
        ]
        # 1 while the model's own weights are the average, as they are before the first step.
        self.applied = add_state(self, "applied", (), 1)
        self.built = True

    def update(self, weights: Sequence[keras.Variable], rate: Tensor) -> None:
        for weight, spare in zip(weights, self.spares, strict=True):
            value = ops.stop_gradient(ops.convert_to_tensor(weight))
            if "float" in weight.dtype:
                old = ops.convert_to_tensor(spare)
                value = old + ops.cast(rate, weight.dtype) * (value - old)
            spare.assign(value)
        self.applied.assign(0.0)

    def read(self, weights: Sequence[keras.Variable]) -> list[Tensor]:
        """The average, wherever it is."""
        applied = ops.convert_to_tensor(self.applied) > 0
        return [
            backend.where(applied, ops.convert_to_tensor(weight), ops.convert_to_tensor(spare))
            for weight, spare in zip(weights, self.spares, strict=True)
        ]

    def trade(self, weights: Sequence[keras.Variable]) -> None:
        for weight, spare in zip(weights, self.spares, strict=True):
            # Through the host, since two JAX variables must never share a buffer.
            held = spare.numpy().copy()
            spare.assign(weight.numpy().copy())
            weight.assign(held)
        self.applied.assign(1 - self.applied.numpy())


def add_state(
    layer: keras.Layer, name: str, shape: Any, value: float, dtype: str = "float32"
) -> keras.Variable:
    """A weight that replicas may assign to in a training step."""
    return layer.add_weight(
        name=name,
        shape=shape,
        initializer=keras.initializers.Constant(value) if value else "zeros",
        dtype=dtype,
        trainable=False,
        aggregation="mean" if "float" in dtype else "only_first_replica",
    )

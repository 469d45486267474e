"""A classifier for each context, behind a network's last `Dense` layer."""

import math
from typing import Any

import keras
from keras import activations, ops

from keras_sbn.layers.sbn.context import read_context
from keras_sbn.ops import Tensor, backend


@keras.saving.register_keras_serializable(package="keras_sbn")
class ContextHead(keras.layers.Layer):
    """Blends a `Dense` layer's logits with those of each row's own context. For context k:

        logits = (1 - trust[k]) * shared + features @ kernel[k] + bias[k]

    Call it on `[features, shared, ids]`, where the first two are the input and the logits of the
    `Dense` layer. Training, and the id -1, use the shared logits alone. Any other id that is out
    of range gives NaN. No gradient reaches the weights: `ContextModel.adapt` writes them, and they
    are zero until it has.

    Args:
        num_contexts: The number of contexts, K.
        dense_name: The name of the `Dense` layer.
        activation: The one that the `Dense` layer had, which is applied here instead.
        **kwargs: Those of `keras.layers.Layer`.

    Attributes:
        label_counts: By context and class, how many labelled rows there were. One unit stands
            for two classes.
        label_means: Their mean features. Like the counts, they serve only further adapting.
    """

    def __init__(
        self, num_contexts: int, dense_name: str, activation: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.num_contexts, self.dense_name = num_contexts, dense_name
        self.activation = activations.get(activation)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        def table(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(
                name=name,
                shape=(self.num_contexts, *shape),
                initializer="zeros",
                dtype="float64" if self.variable_dtype == "float64" else "float32",
                trainable=False,
                autocast=False,
            )

        features, units = input_shape[0][-1], input_shape[1][-1]
        self.trust = table("trust")
        self.kernel = table("kernel", features, units)
        self.bias = table("bias", units)
        self.label_counts = table("label_counts", max(units, 2))
        self.label_means = table("label_means", max(units, 2), features)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        features, shared, ids = inputs
        if training:
            return self.activation(shared)
        context = read_context(backend.place(ids), shared, self.num_contexts)
        rows = [
            backend.gather(backend.read(weight, weight.dtype), context.ids)
            for weight in (self.trust, self.kernel, self.bias)
        ]
        logits = self.blend(features, shared, *rows)
        if context.all_known is not True:
            logits = backend.where(context.known[:, None], logits, shared)
            logits = backend.where(context.valid[:, None], logits, math.nan)
        return self.activation(logits)

    def blend(
        self, features: Tensor, shared: Tensor, trust: Tensor, kernel: Tensor, bias: Tensor
    ) -> Tensor:
        """The logits, given a classifier for each row of `features`, or one for all of them."""
        features, shared = (backend.cast(x, self.kernel.dtype) for x in (features, shared))
        own = features @ kernel if len(kernel.shape) == 2 else (features[:, None] @ kernel)[:, 0]
        return backend.cast(shared - trust[:, None] * shared + own + bias, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return tuple(input_shape[1])

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor | None:
        return previous_mask and previous_mask[1]

    def load_own_variables(self, store: Any) -> None:
        """A file from a model without this layer has no entry for it, and no classifiers."""
        for weight in self.weights:
            weight.assign(ops.zeros(weight.shape, weight.dtype))
        if len(store.keys()):
            super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_contexts": self.num_contexts,
            "dense_name": self.dense_name,
            "activation": activations.serialize(self.activation),
        }

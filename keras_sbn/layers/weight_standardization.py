"""Convolutions with scaled weight standardization.

Follows Brock et al., "Characterizing signal propagation to close the performance gap in
unnormalized ResNets" (2021), whose layer FedWon (Zhuang and Lyu, 2023) uses in place of BN.
"""

import math
import numbers
from typing import Any, ClassVar

import keras
from keras import ops

from keras_sbn.ops import Tensor

# One over the deviation of a rectified standard normal: it keeps a norm-free signal's scale.
RELU_GAIN = math.sqrt(2 / (1 - 1 / math.pi))


def standardize_kernel(
    kernel: Tensor, scale: Tensor | float, epsilon: float, filter_axes: int = 1
) -> Tensor:
    """`scale * (kernel - mean) / sqrt(max(N * variance, epsilon))` for each filter.

    A filter is one index of the last `filter_axes` axes, and N is the number of weights in one.
    """
    filters = ops.reshape(kernel, (-1, math.prod(kernel.shape[-filter_axes:])))
    centred = filters - ops.mean(filters, axis=0)
    # N times the biased variance. The floor comes before the root, whose slope at 0 is infinite.
    energy = ops.maximum(ops.sum(centred * centred, axis=0), epsilon)
    return ops.reshape(centred * (scale * ops.rsqrt(energy)), kernel.shape)


class WeightStandardized(keras.layers.Layer):
    """Private base class, which goes before a Keras convolution, `stock_class`, in the bases."""

    stock_class: ClassVar[Any]
    # How many of the kernel's last axes tell one filter from another.
    filter_axes: ClassVar[int] = 1
    lora_enabled = False

    def __init__(
        self,
        *args: Any,
        gamma: float = 1.0,
        use_gain: bool = True,
        gain_initializer: keras.Initializer | str | dict[str, Any] | None = None,
        epsilon: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        for name, value in (("gamma", gamma), ("epsilon", epsilon)):
            if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
                raise ValueError(
                    f"`{name}` must be a positive, finite number. Received: {name}={value!r}"
                )
        self.gamma = float(gamma)
        self.use_gain = bool(use_gain)
        if gain_initializer is None:
            gain_initializer = keras.initializers.Constant(RELU_GAIN if gamma == 1 else 1.0)
        self.gain_initializer = keras.initializers.get(gain_initializer)
        self.epsilon = float(epsilon)
        self.gain: keras.Variable | None = None

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        shape = tuple(self.kernel.shape)
        if self.use_gain:
            filters = math.prod(shape[-self.filter_axes :])
            self.gain = self.add_weight((filters,), self.gain_initializer, name="gain")

    @property
    def has_single_weights(self) -> bool:
        """Whether each filter is one weight. It would standardize to 0, so it is only scaled."""
        return math.prod(self.kernel.shape[: -self.filter_axes]) == 1

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.has_single_weights:
            store["only_scaled"] = True

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        values = {key: store[key] for key in keys - {"only_scaled"}}
        if self.built and self.has_single_weights and "only_scaled" not in keys:
            values["0"] = ops.zeros(self.kernel.shape)  # The file's layer convolved with zeros.
        super().load_own_variables(values)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Under mixed precision a filter is rounded after it is standardized, not before.
        kwargs.setdefault("autocast", kwargs.get("name") not in ("kernel", "gain"))
        weight = super().add_weight(*args, **kwargs)
        if weight.name == "kernel":
            weight.unit_axes = self.filter_axes  # `AdaptiveGradientClipping` sees no layers
        return weight

    def call(self, inputs: Tensor) -> Tensor:
        # Keras's `Conv1D` and `DepthwiseConv2D` would not go through `convolution_op`.
        outputs = self.convolution_op(inputs, self.kernel)
        if self.use_bias:
            after = 0 if self.data_format == "channels_last" else self.rank
            outputs = ops.add(outputs, ops.reshape(self.bias, (-1,) + (1,) * after))
        return outputs if self.activation is None else self.activation(outputs)

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return self._convolve(inputs, ops.cast(self._standardize(kernel), self.compute_dtype))

    def standardized_kernel(self) -> Tensor:
        """The kernel with which Keras's layer gives the same output, gain and LoRA included."""
        return self._standardize(self.kernel)

    def stock_config(self) -> dict[str, Any]:
        """The config of the `stock_class` layer that can hold `standardized_kernel()`."""
        # A constraint on the raw kernel does not hold for the standardized one.
        dropped = ("lora_rank", "lora_alpha", "kernel_constraint", "depthwise_constraint")
        return {k: v for k, v in self.stock_class.get_config(self).items() if k not in dropped}

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "gamma": self.gamma,
            "use_gain": self.use_gain,
            "gain_initializer": keras.initializers.serialize(self.gain_initializer),
            "epsilon": self.epsilon,
        }

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def _standardize(self, kernel: Tensor) -> Tensor:
        dtype = "float64" if self.variable_dtype == "float64" else "float32"
        scale = self.gamma if self.gain is None else self.gamma * ops.cast(self.gain, dtype)
        if self.has_single_weights:
            return ops.reshape(ops.reshape(ops.cast(kernel, dtype), (-1,)) * scale, kernel.shape)
        return standardize_kernel(ops.cast(kernel, dtype), scale, self.epsilon, self.filter_axes)


class WSConv(WeightStandardized):
    """Private base class of the 1D, 2D and 3D layers, which have `filters` and take LoRA."""

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        # LoRA's weights come last, as after `enable_lora`, so that a clone has the same order.
        lora_rank: int | None = self.lora_rank
        self.lora_rank: int | None = None
        try:
            super().build(input_shape)
        finally:
            self.lora_rank = lora_rank
        if lora_rank:
            self.enable_lora(lora_rank, lora_alpha=self.lora_alpha)

    # Keras's layer saves its kernel and bias by name, and would leave the gain out.
    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.gain is not None:
            store["gain"] = self.gain

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.gain is not None:
            self.gain.assign(store["gain"])

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        padding = self.padding
        if padding == "causal":
            widths = [(0, 0)] * 3
            time = 1 if self.data_format == "channels_last" else 2
            widths[time] = (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0)
            inputs, padding = ops.pad(inputs, widths), "valid"
        strides = list(self.strides)
        return ops.conv(inputs, kernel, strides, padding, self.data_format, self.dilation_rate)


@keras.saving.register_keras_serializable(package="keras_sbn")
class WSConv2D(WSConv, keras.layers.Conv2D):
    """A `Conv2D` whose filters are standardized on every call. It convolves with

        gamma * gain * (kernel - mean) / sqrt(max(N * variance, epsilon))

    where the mean and the biased variance are those of each output filter, and N is the number of
    its weights. `kernel` stays the raw weight, on which initializers, regularizers and constraints
    act; `standardized_kernel()` gives the above. `gain` follows `kernel` and `bias` in `weights`.

    Under mixed precision, filters are standardized in float32 and then rounded. A LoRA update is
    added before standardizing, and Keras rounds that sum first. `gain` and `bias` stay trainable
    under LoRA. A filter of one weight would standardize to 0, so it is only scaled.

    Args:
        *args: `filters`, `kernel_size` and the other arguments of `Conv2D`, also by name.
        gamma: A fixed, positive factor.
        use_gain: Whether to learn `gain`, one factor per filter.
        gain_initializer: The first value of `gain`. By default it is `sqrt(2 / (1 - 1 / pi))`, or
            1.71286, which keeps the variance of a ReLU network's activations the same from layer
            to layer. With a `gamma` other than 1, it is 1.
        epsilon: The floor under `N * variance`, which keeps a constant filter finite.

    Call arguments:
        inputs: A tensor of shape `(batch, height, width, channels)`, or with its channels first.

    Example:
        ```python
        import numpy as np
        from keras_sbn import WSConv2D

        layer = WSConv2D(16, 3, activation="relu")
        print(layer(np.ones((2, 8, 8, 3), "float32")).shape)  # (2, 6, 6, 16)
        ```

    Reference:
        - [Brock et al., 2021](https://arxiv.org/abs/2101.08692)
    """

    stock_class = keras.layers.Conv2D


@keras.saving.register_keras_serializable(package="keras_sbn")
class WSConv1D(WSConv, keras.layers.Conv1D):
    """A `Conv1D` that also takes the arguments of `WSConv2D`, and is standardized in the same way.

    Call arguments:
        inputs: A tensor of shape `(batch, steps, channels)`, or with its channels first.

    Example:
        ```python
        import numpy as np
        from keras_sbn import WSConv1D

        layer = WSConv1D(16, 5, padding="causal")
        print(layer(np.ones((2, 24, 8), "float32")).shape)  # (2, 24, 16)
        ```

    Reference:
        - [Brock et al., 2021](https://arxiv.org/abs/2101.08692)
    """

    stock_class = keras.layers.Conv1D


@keras.saving.register_keras_serializable(package="keras_sbn")
class WSConv3D(WSConv, keras.layers.Conv3D):
    """A `Conv3D` that also takes the arguments of `WSConv2D`, and is standardized in the same way.

    Call arguments:
        inputs: A tensor of shape `(batch, *three sizes, channels)`, or with its channels first.

    Example:
        ```python
        import numpy as np
        from keras_sbn import WSConv3D

        layer = WSConv3D(8, 3)
        print(layer(np.ones((2, 4, 4, 4, 1), "float32")).shape)  # (2, 2, 2, 2, 8)
        ```

    Reference:
        - [Brock et al., 2021](https://arxiv.org/abs/2101.08692)
    """

    stock_class = keras.layers.Conv3D


@keras.saving.register_keras_serializable(package="keras_sbn")
class WSDepthwiseConv2D(WeightStandardized, keras.layers.DepthwiseConv2D):
    """A `DepthwiseConv2D` that also takes the arguments of `WSConv2D`, and is standardized alike.

    The kernel's shape is `(height, width, channels, depth_multiplier)`. A filter is the
    `height * width` weights of one output channel, and is also one unit for
    `AdaptiveGradientClipping`.

    Call arguments:
        inputs: A tensor of shape `(batch, height, width, channels)`, or with its channels first.

    Example:
        ```python
        import numpy as np
        from keras_sbn import WSDepthwiseConv2D

        layer = WSDepthwiseConv2D(3, depth_multiplier=2)
        print(layer(np.ones((2, 8, 8, 3), "float32")).shape)  # (2, 6, 6, 6)
        ```

    Reference:
        - [Brock et al., 2021](https://arxiv.org/abs/2101.08692)
    """

    stock_class = keras.layers.DepthwiseConv2D
    filter_axes = 2

    def _convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.depthwise_conv(
            inputs, kernel, self.strides, self.padding, self.data_format, self.dilation_rate
        )

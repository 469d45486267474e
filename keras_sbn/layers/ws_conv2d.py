"""A convolution with scaled weight standardization.

Follows Brock et al., "Characterizing signal propagation to close the performance gap in
unnormalized ResNets" (2021), whose layer FedWon (Zhuang and Lyu, 2023) uses in place of BN.
"""

import math
import numbers
import warnings
from typing import Any

import keras
from keras import ops

from keras_sbn.ops import Tensor
from keras_sbn.ops.weight_standardization import standardize_kernel


@keras.saving.register_keras_serializable(package="keras_sbn")
class WSConv2D(keras.layers.Conv2D):
    """A `Conv2D` whose filters are standardized on every call. It convolves with

        gamma * gain * (kernel - mean) / sqrt(max(N * variance, epsilon))

    where the mean and the biased variance are those of each output filter, and N is its fan-in.
    `kernel` stays the raw weight; `standardized_kernel()` gives the above.

    Args:
        filters: As in `Conv2D`, like every argument not listed here.
        kernel_size: As in `Conv2D`.
        gamma: A fixed, positive factor. 1.7139588594 keeps the variance of a ReLU network's
            activations the same from layer to layer.
        use_gain: Whether to learn `gain`, one factor a filter, which starts at 1.
        epsilon: The floor under `N * variance`, which keeps a constant filter finite.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        *args: Any,
        gamma: float = 1.0,
        use_gain: bool = True,
        epsilon: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(filters, kernel_size, *args, **kwargs)
        for name, value in (("gamma", gamma), ("epsilon", epsilon)):
            if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
                raise ValueError(
                    f"`{name}` must be a positive, finite number. Received: {name}={value!r}"
                )
        self.gamma = float(gamma)
        self.use_gain = bool(use_gain)
        self.epsilon = float(epsilon)
        self.gain: keras.Variable | None = None

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        # LoRA's weights come last, as after `enable_lora`, so that a clone has the same order.
        lora_rank: int | None = self.lora_rank
        self.lora_rank: int | None = None
        try:
            super().build(input_shape)
        finally:
            self.lora_rank = lora_rank
        if self.use_gain:
            self.gain = self.add_weight(name="gain", shape=(self.filters,), initializer="ones")
        if math.prod(self.kernel.shape[:-1]) == 1:
            warnings.warn(
                f"Each filter of WSConv2D '{self.name}' has a single weight, which standardizes "
                "to 0, so the layer ignores its input. Use `Conv2D` here. "
                f"Received: kernel_size={self.kernel_size} and one input channel a group",
                stacklevel=2,
            )
        if lora_rank:
            self.enable_lora(lora_rank, lora_alpha=self.lora_alpha)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Under mixed precision a filter is rounded after it is standardized, not before.
        kwargs.setdefault("autocast", kwargs.get("name") not in ("kernel", "gain"))
        return super().add_weight(*args, **kwargs)

    def standardized_kernel(self) -> Tensor:
        """The kernel with which a `Conv2D` gives the same output, gain and LoRA included."""
        return self._standardize(self.kernel)

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        kernel = ops.cast(self._standardize(kernel), self.compute_dtype)
        return super().convolution_op(inputs, kernel)

    def _standardize(self, kernel: Tensor) -> Tensor:
        dtype = "float64" if self.variable_dtype == "float64" else "float32"
        scale = self.gamma if self.gain is None else self.gamma * ops.cast(self.gain, dtype)
        return standardize_kernel(ops.cast(kernel, dtype), scale, self.epsilon)

    # `Conv2D` saves its kernel and bias by name, and would leave the gain out.
    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.gain is not None:
            store["gain"] = self.gain

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.gain is not None:
            self.gain.assign(store["gain"])

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "gamma": self.gamma,
            "use_gain": self.use_gain,
            "epsilon": self.epsilon,
        }

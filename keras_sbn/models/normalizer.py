"""What `normalization=` means, for every network."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_sbn.arguments import check_counts
from keras_sbn.layers.mixture_normalization import MixtureNormalization
from keras_sbn.layers.mode_normalization import ModeNormalization
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.weight_standardization import WSConv2D
from keras_sbn.ops import Tensor

NORMALIZATIONS = ("bn", "ln", "in", "gn", "mn", "moden", "sbn", "ws")

# The K that the SBN paper found best for each, with its ViT on CIFAR-100.
_DEFAULT_COUNTS = {"mn": 5, "moden": 3}


class Normalizer:
    """Makes the norm layers and convolutions of one network, and holds the context they share.

    Attributes:
        inputs: What the model takes: `images`, or `[images, context]` for "sbn" without an
            assignment.
    """

    def __init__(
        self,
        normalization: str,
        images: Tensor,
        *,
        num_contexts: int | None = None,
        assignment: Callable[[Tensor], Tensor] | None = None,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        layer_args: Mapping[str, Any] | None = None,
    ) -> None:
        if normalization not in NORMALIZATIONS:
            raise ValueError(
                f"`normalization` must be one of {', '.join(NORMALIZATIONS)}. "
                f"Received: normalization={normalization!r}"
            )
        if assignment is not None and normalization != "sbn":
            raise ValueError(
                '`assignment` gives contexts, which only normalization="sbn" uses. '
                f"Received: normalization={normalization!r}"
            )
        assigned = getattr(assignment, "num_contexts", None)
        if num_contexts is None:
            num_contexts = assigned or _DEFAULT_COUNTS.get(normalization)
        if num_contexts is not None or normalization == "sbn":
            check_counts(num_contexts=num_contexts)
        if assigned not in (None, num_contexts):
            raise ValueError(
                f"`num_contexts` must be that of `assignment`, {assigned}, or be left out. "
                f"Received: num_contexts={num_contexts}"
            )
        self.normalization = normalization
        self.num_contexts: Any = num_contexts
        self.momentum = momentum
        self.epsilon = epsilon
        self.layer_args = dict(layer_args or {})

        self.inputs, self.context = images, None
        if assignment is not None:
            self.context = assignment(images)
        elif normalization == "sbn":
            self.context = keras.Input((), dtype="int32", name="context")
            self.inputs = [images, self.context]

    def __call__(self, x: Tensor, name: str) -> Tensor:
        """Applies a new norm layer to the last axis of `x`; under "ws" there is none."""
        options = {"epsilon": self.epsilon, "name": name, **self.layer_args}
        moving = {"momentum": self.momentum, **options}
        match self.normalization:
            case "bn":
                return keras.layers.BatchNormalization(**moving)(x)
            case "ln":
                return keras.layers.LayerNormalization(**options)(x)
            case "in":
                return keras.layers.GroupNormalization(groups=-1, **options)(x)
            case "gn":
                return keras.layers.GroupNormalization(**{"groups": _groups(x), **options})(x)
            case "mn":
                return MixtureNormalization(self.num_contexts, **moving)(x)
            case "moden":
                return ModeNormalization(self.num_contexts, **moving)(x)
            case "sbn":
                return SupervisedBatchNormalization(self.num_contexts, **moving)([x, self.context])
        return x

    def conv(
        self, filters: int, kernel_size: int, *, ws_gamma: float = 1.0, **options: Any
    ) -> keras.layers.Layer:
        """A channels-last `Conv2D`, or under "ws" a `WSConv2D` with `gamma=ws_gamma`."""
        options = {"data_format": "channels_last", **options}
        if self.normalization == "ws":
            options = {"gamma": ws_gamma, "gain_initializer": "ones", **options, **self.layer_args}
            return WSConv2D(filters, kernel_size, **options)
        return keras.layers.Conv2D(filters, kernel_size, **options)


def _groups(x: Tensor) -> int:
    """The usual 32, or as near as divides the channels; one channel a group would be "in"."""
    channels = x.shape[-1]
    return max((n for n in range(1, min(32, channels // 2) + 1) if channels % n == 0), default=1)

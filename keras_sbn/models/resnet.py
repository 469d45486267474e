"""The wide residual network of Zagoruyko and Komodakis, as AdaMatch uses it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_sbn.arguments import check_counts
from keras_sbn.layers.weight_standardization import RELU_GAIN
from keras_sbn.models.arguments import image_input
from keras_sbn.models.normalizer import Normalizer
from keras_sbn.ops import Tensor


def wide_resnet(
    input_shape: Sequence[int | None] = (32, 32, 3),
    num_classes: int = 10,
    *,
    normalization: str = "bn",
    num_contexts: int | None = None,
    assignment: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.99,
    normalization_args: Mapping[str, Any] | None = None,
    preprocessing: Callable[[Tensor], Tensor] | None = None,
    depth: int = 28,
    width: int = 2,
    stem_strides: int = 1,
    kernel_decay: float = 0.0,
    name: str = "wide_resnet",
) -> keras.Model:
    """WRN-`depth`-`width`: a convolution, then three groups of pre-activation residual blocks.

    Under "ws", each block's branch starts scaled by one over the root of the number of blocks, so
    that the signal does not grow with depth. The result and the other arguments are as in
    `cifar_cnn`.

    Args:
        depth: 6n + 4, for n blocks in each group.
        width: The groups have 16, 32 and 64 times this many filters.
        stem_strides: The stride of the first convolution. A stride of 2 quarters the work.
        kernel_decay: Adds `kernel_decay / 2` times the kernels' sum of squares to the loss.

    Example:
        ```python
        from keras_sbn import models

        model = models.wide_resnet((None, None, 3), 5, normalization="gn", depth=10, width=1)
        assert model.output_shape == (None, 5)
        ```

    Reference:
        - [Zagoruyko and Komodakis, 2016](https://arxiv.org/abs/1605.07146)
    """
    check_counts(num_classes=num_classes, depth=depth, width=width, stem_strides=stem_strides)
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"`depth` must be 6n + 4, such as 10, 16 or 28. Received: depth={depth}")
    images = image_input(input_shape, free_size=True)
    norm = Normalizer(
        normalization,
        images,
        num_contexts=num_contexts,
        assignment=assignment,
        momentum=momentum,
        layer_args=normalization_args,
    )
    blocks = (depth - 4) // 6
    decay = keras.regularizers.L2(kernel_decay / 2) if kernel_decay else None

    def conv(x: Tensor, filters: int, size: int, strides: int, name: str, gain: float) -> Tensor:
        return norm.conv(
            filters,
            size,
            strides=strides,
            padding="same",
            use_bias=normalization == "ws",  # elsewhere the norms' beta does its job
            kernel_initializer="he_normal",
            kernel_regularizer=decay,
            ws_gamma=gain,
            name=name,
        )(x)

    def activate(x: Tensor, name: str) -> Tensor:
        return keras.layers.ReLU(name=f"{name}_relu")(norm(x, f"{name}_norm"))

    x = images if preprocessing is None else preprocessing(images)
    x = conv(x, 16, 3, stem_strides, "stem", 1.0)
    for group in range(3):
        filters = 16 * width * 2**group
        for block in range(blocks):
            prefix, strides = f"block_{group + 1}_{block + 1}", 2 if group and not block else 1
            y = activate(x, f"{prefix}_a")
            if strides > 1 or x.shape[-1] != filters:
                x = conv(y, filters, 1, strides, f"{prefix}_shortcut", RELU_GAIN)
            y = conv(y, filters, 3, strides, f"{prefix}_a_conv", RELU_GAIN)
            # Without norms, branches of full size would double the variance in every block.
            gain = RELU_GAIN * (3 * blocks) ** -0.5
            y = conv(activate(y, f"{prefix}_b"), filters, 3, 1, f"{prefix}_b_conv", gain)
            x = keras.layers.Add(name=f"{prefix}_add")([x, y])
    x = activate(x, "last")
    x = keras.layers.GlobalAveragePooling2D(data_format="channels_last", name="average")(x)
    logits = keras.layers.Dense(num_classes, kernel_regularizer=decay, name="logits")(x)
    return keras.Model(norm.inputs, logits, name=name)

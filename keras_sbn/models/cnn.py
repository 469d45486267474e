"""The CIFAR-10 network of Faye, Azzag and Lebbah, "Supervised Batch Normalization"."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_sbn.arguments import check_counts
from keras_sbn.layers.weight_standardization import RELU_GAIN
from keras_sbn.models.arguments import check_widths, image_input
from keras_sbn.models.normalizer import Normalizer
from keras_sbn.ops import Tensor


def cifar_cnn(
    input_shape: Sequence[int | None] = (32, 32, 3),
    num_classes: int = 10,
    *,
    normalization: str = "bn",
    num_contexts: int | None = None,
    assignment: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.99,
    normalization_args: Mapping[str, Any] | None = None,
    preprocessing: Callable[[Tensor], Tensor] | None = None,
    filters: Sequence[int] = (64, 128, 128, 256),
    name: str = "cifar_cnn",
) -> keras.Model:
    """5x5 convolutions, each with a norm and ReLU, then average pooling and a dense layer.

    3x3 max pooling with stride 2 follows every convolution but the last.

    Args:
        input_shape: `(height, width, channels)`. The height and width may be None.
        num_classes: The number of logits.
        normalization: "bn" is batch, "ln" layer, "in" instance, "mn" mixture, "moden" mode and
            "sbn" supervised batch normalization. "gn" is group normalization, with the most groups,
            up to 32, that divide the channels and hold at least two each. "ws" uses `WSConv2D`
            convolutions with the gain for ReLU, and no norm layers.
        num_contexts: The contexts of "sbn" (by default those of `assignment`), the components of
            "mn" (default 5) or the modes of "moden" (default 3). The others ignore it.
        assignment: For "sbn", a layer that maps the images, before `preprocessing`, to their
            contexts, such as `KMeansAssignment`.
        momentum: Momentum of the norms' moving statistics. Lower it for a short run.
        normalization_args: More arguments for each norm layer, or under "ws" each `WSConv2D`.
        preprocessing: A layer applied to the images first, such as scaling and augmentation.
        filters: The width of each convolution.
        name: The model's name.

    Returns:
        An uncompiled model from channels-last `images` to logits. Under "sbn" without an
            `assignment` it takes `[images, context]`, with int32 ids of shape `(N,)`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import models

        model = models.cifar_cnn((8, 8, 3), normalization="sbn", num_contexts=2, filters=(4,))
        images, site = np.zeros((2, 8, 8, 3), "float32"), np.array([0, 1])
        assert model.predict([images, site], verbose=0).shape == (2, 10)
        ```

    Reference:
        - [Faye, Azzag and Lebbah, 2024](https://arxiv.org/abs/2405.17027)
    """
    check_counts(num_classes=num_classes)
    check_widths("filters", filters)
    images = image_input(input_shape, free_size=True)
    norm = Normalizer(
        normalization,
        images,
        num_contexts=num_contexts,
        assignment=assignment,
        momentum=momentum,
        layer_args=normalization_args,
    )
    x = images if preprocessing is None else preprocessing(images)
    for block, width in enumerate(filters, start=1):
        x = norm.conv(width, 5, padding="same", ws_gamma=RELU_GAIN, name=f"conv_{block}")(x)
        x = norm(x, f"norm_{block}")
        x = keras.layers.ReLU(name=f"relu_{block}")(x)
        if block < len(filters):
            x = keras.layers.MaxPooling2D(
                3, strides=2, padding="same", data_format="channels_last", name=f"pool_{block}"
            )(x)
    x = keras.layers.GlobalAveragePooling2D(data_format="channels_last", name="average")(x)
    logits = keras.layers.Dense(num_classes, name="logits")(x)
    return keras.Model(norm.inputs, logits, name=name)

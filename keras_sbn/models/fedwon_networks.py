"""The two networks of FedWon (Zhuang and Lyu), as laid out in med-air/FedBN.

AlexNet departs from that code in its padding, which is "same" so that small images fit, and in
having no adaptive pooling before the dense layers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_sbn.arguments import check_counts
from keras_sbn.layers.weight_standardization import RELU_GAIN
from keras_sbn.models.arguments import check_widths, image_input
from keras_sbn.models.normalizer import Normalizer
from keras_sbn.ops import Tensor

# Each convolution's kernel size and stride, and the size of the stride-2 pooling after it.
_DIGITS_BLOCKS = ((5, 1, 2), (5, 1, 2), (5, 1, None))
_ALEXNET_BLOCKS = ((11, 4, 3), (5, 1, 3), (3, 1, None), (3, 1, None), (3, 1, 3))


def digits_cnn(
    input_shape: Sequence[int] = (28, 28, 3),
    num_classes: int = 10,
    *,
    normalization: str = "bn",
    num_contexts: int | None = None,
    assignment: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.99,
    normalization_args: Mapping[str, Any] | None = None,
    preprocessing: Callable[[Tensor], Tensor] | None = None,
    filters: Sequence[int] = (64, 64, 128),
    units: Sequence[int] = (2048, 512),
    normalize_dense: bool = True,
    dropout: float = 0.0,
    name: str = "digits_cnn",
) -> keras.Model:
    """Three 5x5 convolutions, with 2x2 max pooling after the first two, then dense layers.

    Every layer but the last has a norm and ReLU. Arguments not listed are as in `cifar_cnn`.

    Args:
        filters: The widths of the three convolutions.
        units: The widths of the hidden dense layers.
        normalize_dense: False leaves the dense layers without a norm. In a batch of one or two,
            BN has too few values there to work with.
        dropout: The rate of dropout before each hidden dense layer.

    Example:
        ```python
        from keras_sbn import models

        model = models.digits_cnn((16, 16, 1), normalization="ws", filters=(4, 4, 8), units=(16,))
        assert model.output_shape == (None, 10)
        ```

    Reference:
        - [Zhuang and Lyu, FedWon](https://arxiv.org/abs/2306.05879)
    """
    images = image_input(input_shape, free_size=False)
    norm = Normalizer(
        normalization,
        images,
        num_contexts=num_contexts,
        assignment=assignment,
        momentum=momentum,
        layer_args=normalization_args,
    )
    x = images if preprocessing is None else preprocessing(images)
    x = _convolutions(x, norm, _DIGITS_BLOCKS, filters)
    logits = _classifier(x, norm if normalize_dense else None, units, dropout, num_classes)
    return keras.Model(norm.inputs, logits, name=name)


def alexnet(
    input_shape: Sequence[int] = (192, 192, 3),
    num_classes: int = 10,
    *,
    normalization: str = "bn",
    num_contexts: int | None = None,
    assignment: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.99,
    normalization_args: Mapping[str, Any] | None = None,
    preprocessing: Callable[[Tensor], Tensor] | None = None,
    filters: Sequence[int] = (64, 192, 384, 256, 256),
    units: Sequence[int] = (4096, 4096),
    normalize_dense: bool = True,
    dropout: float = 0.0,
    name: str = "alexnet",
) -> keras.Model:
    """AlexNet: five convolutions, which shrink each side 32 times, then dense layers.

    Every layer but the last has a norm and ReLU. The default size gives the original's 6x6 map.
    Padding is "same", so any size fits. The arguments are those of `digits_cnn`, with five
    `filters`.

    Example:
        ```python
        from keras_sbn import models

        model = models.alexnet((64, 64, 3), filters=(4, 8, 8, 8, 8), units=(16, 16))
        assert model.output_shape == (None, 10)
        ```

    Reference:
        - [Zhuang and Lyu, FedWon](https://arxiv.org/abs/2306.05879)
    """
    images = image_input(input_shape, free_size=False)
    norm = Normalizer(
        normalization,
        images,
        num_contexts=num_contexts,
        assignment=assignment,
        momentum=momentum,
        layer_args=normalization_args,
    )
    x = images if preprocessing is None else preprocessing(images)
    x = _convolutions(x, norm, _ALEXNET_BLOCKS, filters)
    logits = _classifier(x, norm if normalize_dense else None, units, dropout, num_classes)
    return keras.Model(norm.inputs, logits, name=name)


def _convolutions(
    x: Tensor,
    norm: Normalizer,
    blocks: Sequence[tuple[int, int, int | None]],
    filters: Sequence[int],
) -> Tensor:
    check_widths("filters", filters)
    if len(filters) != len(blocks):
        raise ValueError(
            f"`filters` must hold {len(blocks)} widths, one a convolution. "
            f"Received: filters={filters!r}"
        )
    for n, (width, (size, stride, pool)) in enumerate(zip(filters, blocks, strict=True), start=1):
        x = norm.conv(
            width, size, strides=stride, padding="same", ws_gamma=RELU_GAIN, name=f"conv_{n}"
        )(x)
        x = keras.layers.ReLU(name=f"relu_{n}")(norm(x, f"norm_{n}"))
        if pool:
            x = keras.layers.MaxPooling2D(
                pool, strides=2, padding="same", data_format="channels_last", name=f"pool_{n}"
            )(x)
    return keras.layers.Flatten(data_format="channels_last", name="flatten")(x)


def _classifier(
    x: Tensor, norm: Normalizer | None, units: Sequence[int], dropout: float, num_classes: int
) -> Tensor:
    check_counts(num_classes=num_classes)
    check_widths("units", units, allow_empty=True)
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ValueError(f"`dropout` must be at least 0 and below 1. Received: dropout={dropout!r}")
    if norm is not None and norm.normalization == "in" and units:
        raise ValueError(
            'normalization="in" needs `normalize_dense=False`: a dense layer has one value a '
            "channel, which instance normalization would turn into a constant."
        )
    for n, width in enumerate(units, start=1):
        if dropout:
            x = keras.layers.Dropout(dropout, name=f"dropout_{n}")(x)
        x = keras.layers.Dense(width, name=f"dense_{n}")(x)
        if norm is not None:
            x = norm(x, f"dense_norm_{n}")
        x = keras.layers.ReLU(name=f"dense_relu_{n}")(x)
    return keras.layers.Dense(num_classes, name="logits")(x)

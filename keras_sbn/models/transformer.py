"""The vision transformer for CIFAR-100 in "Supervised Batch Normalization".

The paper takes its design from the keras.io example for CIFAR-100: pre-norm blocks, learned
positions, and no class token.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_sbn.arguments import check_counts
from keras_sbn.layers.position_embedding import PositionEmbedding
from keras_sbn.models.arguments import check_widths, image_input
from keras_sbn.models.normalizer import Normalizer
from keras_sbn.ops import Tensor

_EPSILON = 1e-6


def vit(
    input_shape: Sequence[int] = (72, 72, 3),
    num_classes: int = 100,
    *,
    normalization: str = "ln",
    num_contexts: int | None = None,
    assignment: Callable[[Tensor], Tensor] | None = None,
    momentum: float = 0.99,
    normalization_args: Mapping[str, Any] | None = None,
    preprocessing: Callable[[Tensor], Tensor] | None = None,
    patch_size: int = 6,
    width: int = 64,
    depth: int = 8,
    num_heads: int = 4,
    key_dim: int = 64,
    dropout: float = 0.1,
    head_units: Sequence[int] = (2048, 1024),
    head_dropout: float = 0.5,
    name: str = "vit",
) -> keras.Model:
    """A small vision transformer whose tokens are flattened into a dense classifier.

    It has learned positions, pre-norm blocks, GELU activations and no class token. The norms'
    epsilon is 1e-6. The result and the other arguments are as in `cifar_cnn`.

    Args:
        input_shape: `(height, width, channels)`, before `preprocessing`.
        num_classes: The number of logits.
        normalization: "bn", "ln", "in", "gn", "mn", "moden", "sbn", or "ws" for a `WSConv2D`
            patch embedding with the LayerNorms kept.
        patch_size: The side of a patch. Pixels beyond the last whole patch are left out.
        width: The channels of a token. Each block's MLP has twice as many, then as many.
        depth: The number of blocks.
        num_heads: The attention heads of a block.
        key_dim: The size of each head.
        dropout: The rate in attention and in the blocks' MLPs.
        head_units: The widths of the dense layers before the logits.
        head_dropout: The rate after flattening and after each of those layers.
        name: The model's name.

    Example:
        ```python
        from keras_sbn import models

        model = models.vit((16, 16, 3), 10, patch_size=4, width=8, depth=1, head_units=(16,))
        assert model.output_shape == (None, 10)
        ```

    Reference:
        - [Dosovitskiy et al., 2021](https://arxiv.org/abs/2010.11929)
        - [Faye, Azzag and Lebbah, 2024](https://arxiv.org/abs/2405.17027)
    """
    check_counts(num_classes=num_classes, patch_size=patch_size, width=width, depth=depth)
    check_counts(num_heads=num_heads, key_dim=key_dim)
    check_widths("head_units", head_units, allow_empty=True)
    images = image_input(input_shape, free_size=False)
    norm = Normalizer(
        normalization,
        images,
        num_contexts=num_contexts,
        assignment=assignment,
        momentum=momentum,
        epsilon=_EPSILON,
        layer_args=normalization_args,
    )
    x = images if preprocessing is None else preprocessing(images)
    x = _embed(x, norm, patch_size, width)
    normalize = Normalizer("ln", images, epsilon=_EPSILON) if normalization == "ws" else norm
    for number in range(1, depth + 1):
        block = f"block_{number}"
        attention = keras.layers.MultiHeadAttention(
            num_heads, key_dim, dropout=dropout, name=f"{block}_attention"
        )
        tokens = normalize(x, f"{block}_norm_1")
        x = keras.layers.Add(name=f"{block}_add_1")([x, attention(tokens, tokens)])
        tokens = _mlp(normalize(x, f"{block}_norm_2"), (2 * width, width), dropout, block)
        x = keras.layers.Add(name=f"{block}_add_2")([x, tokens])
    x = normalize(x, "head_norm")
    x = keras.layers.Flatten(data_format="channels_last", name="flatten")(x)
    x = keras.layers.Dropout(head_dropout, name="head_dropout")(x)
    x = _mlp(x, head_units, head_dropout, "head")
    logits = keras.layers.Dense(num_classes, name="logits")(x)
    return keras.Model(norm.inputs, logits, name=name)


def _embed(x: Tensor, norm: Normalizer, patch_size: int, width: int) -> Tensor:
    """Images to tokens. A strided convolution is a dense layer applied to each patch."""
    _, rows, columns, channels = x.shape
    if patch_size > min(rows, columns):
        raise ValueError(
            f"`patch_size` must fit in the images, which are {rows} x {columns}. "
            f"Received: patch_size={patch_size}"
        )
    # That dense layer's Glorot scale; a convolution's own would count each filter once a pixel.
    fan_in = patch_size**2 * channels
    initializer = keras.initializers.VarianceScaling(
        2 * fan_in / (fan_in + width), mode="fan_in", distribution="uniform"
    )
    x = norm.conv(
        width, patch_size, strides=patch_size, kernel_initializer=initializer, name="patches"
    )(x)
    x = keras.layers.Reshape((x.shape[1] * x.shape[2], width), name="tokens")(x)
    return PositionEmbedding(name="positions")(x)


def _mlp(x: Tensor, widths: Sequence[int], dropout: float, prefix: str) -> Tensor:
    for number, units in enumerate(widths, start=1):
        x = keras.layers.Dense(units, name=f"{prefix}_dense_{number}")(x)
        # GELU, in the form that LiteRT recognizes. TensorFlow's own has `erfc`, which ONNX lacks.
        x = (x * 0.5) * (keras.ops.erf(x * 0.5**0.5) + 1.0)
        x = keras.layers.Dropout(dropout, name=f"{prefix}_dropout_{number}")(x)
    return x

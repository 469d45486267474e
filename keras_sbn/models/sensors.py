"""A small network for windows of sensor readings."""

from collections.abc import Sequence

import keras
from keras import layers

from keras_sbn.arguments import check_counts, is_integer


def sensor_cnn(
    input_shape: Sequence[int | None], num_classes: int, *, name: str = "sensor_cnn"
) -> keras.Model:
    """Three strided 1D convolutions and a dense layer, with batch normalization throughout.

    The inputs are normalized too, so that a context's statistics also cover the gain and offset of
    each sensor. Pass the result to `ContextModel`.

    Args:
        input_shape: `(time steps, channels)`. The number of time steps may be None.
        num_classes: The number of logits.
        name: The model's name.

    Example:
        ```python
        import keras_sbn

        network = keras_sbn.models.sensor_cnn((24, 8), num_classes=6)
        assert network.output_shape == (None, 6)
        ```
    """
    check_counts(num_classes=num_classes)
    windows = window_input(input_shape)
    x = layers.BatchNormalization(momentum=0.9, name="norm_0")(windows)
    for block, (filters, size) in enumerate([(32, 5), (48, 5), (64, 3)], start=1):
        x = layers.Conv1D(
            filters, size, 2, "same", "channels_last", use_bias=False, name=f"conv_{block}"
        )(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, name=f"norm_{block}")(x))
    x = layers.GlobalAveragePooling1D("channels_last")(x)
    x = layers.Dense(64, use_bias=False, name="dense")(x)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9, name="norm_4")(x))
    logits = layers.Dense(num_classes, name="logits")(layers.Dropout(0.2)(x))
    return keras.Model(windows, logits, name=name)


def window_input(input_shape: Sequence[int | None]) -> keras.KerasTensor:
    """The model's `windows` input."""
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
    if len(shape) != 2 or not (is_integer(shape[1], 1) and is_integer(shape[0] or 1, 1)):
        raise ValueError(
            f"`input_shape` must be (time steps, channels). Received: input_shape={input_shape!r}"
        )
    return keras.Input(shape, name="windows")

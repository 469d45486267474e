"""A small network of learned band powers, for signals from many people or sensors."""

from collections.abc import Sequence

import keras
from keras import layers, ops

from keras_sbn.arguments import check_counts
from keras_sbn.models.sensors import window_input
from keras_sbn.ops import Tensor

_SHORTEST_WINDOW = 8
# Keeps the logarithm finite on a dead channel. The signals have unit variance by then.
_LEAST_POWER = 1e-3


def band_power_net(
    input_shape: Sequence[int | None], num_classes: int, *, name: str = "band_power_net"
) -> keras.Model:
    """The logarithms of learned band powers, under one dense layer. Pass it to `ContextModel`.

    A context's own classifier can use only what the last layer reads. Deeper networks have by then
    thrown away how one person differs from the next, and this one has not. After the logarithm a
    sensor's gain is an offset, which the context's statistics remove.

    The features are each channel's mean, its power, and its power in a few learned bands; the
    powers of 32 learned mixtures of the channels; and 16 features of the signal's shape.

    Args:
        input_shape: `(time steps, channels)`, with at least 8 time steps.
        num_classes: The number of logits.
        name: The model's name.

    Example:
        ```python
        import keras_sbn

        network = keras_sbn.models.band_power_net((24, 8), num_classes=6)
        assert network.count_params() < 20_000
        ```
    """
    check_counts(num_classes=num_classes)
    windows = window_input(input_shape)
    _, time, channels = windows.shape
    if time is None or time < _SHORTEST_WINDOW:
        raise ValueError(
            f"A window must have a fixed length of at least {_SHORTEST_WINDOW} time steps, or it "
            f"is too short to hold a band's power. Received: input_shape={input_shape!r}"
        )
    options = {"data_format": "channels_last", "use_bias": False}
    signal = layers.BatchNormalization(momentum=0.9, name="norm_signal")(windows)
    # Few channels get more bands each, and long windows get narrower ones.
    per_channel, taps = max(3, -(-24 // channels)), 5 if time < 100 else 17
    bands = layers.DepthwiseConv1D(taps, depth_multiplier=per_channel, name="bands", **options)
    mixtures = layers.Conv1D(32, 3, name="mixtures", **options)
    shape = signal
    for block, filters in enumerate([24, 16], start=1):
        shape = layers.Conv1D(filters, 5, 2, "same", name=f"shape_{block}", **options)(shape)
        shape = layers.BatchNormalization(momentum=0.9, name=f"norm_shape_{block}")(shape)
        shape = layers.ReLU()(shape)
    features = [
        *(_log_power(x) for x in (signal, bands(signal), mixtures(signal))),
        _mean(signal),
        ops.log(_mean(shape) + 0.1),
    ]
    x = layers.BatchNormalization(momentum=0.9, name="norm_features")(ops.concatenate(features, -1))
    logits = layers.Dense(num_classes, name="logits")(layers.Dropout(0.2)(x))
    return keras.Model(windows, logits, name=name)


def _mean(x: Tensor) -> Tensor:
    return ops.mean(ops.cast(x, "float32"), axis=1)


def _log_power(x: Tensor) -> Tensor:
    # A square overflows float16 from 256 on.
    return ops.log(ops.mean(ops.square(ops.cast(x, "float32")), axis=1) + _LEAST_POWER)

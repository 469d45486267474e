"""A small network of learned band powers, for signals from many people or sensors."""

from collections.abc import Sequence

import keras
import numpy as np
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

    The features are each channel's mean, its power, and its power in learned bands, which start as
    an even division of the spectrum; the powers of 32 learned mixtures of the channels; and 16
    features of the signal's shape.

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
    per_channel = max(3, -(-48 // channels))
    taps = min(time // 4, max(16, 4 * per_channel // 3)) | 1
    per_channel = min(per_channel, 3 * taps // 4)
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
    bands.kernel.assign(np.repeat(_filter_bank(taps, per_channel)[:, None], channels, axis=1))
    x = layers.BatchNormalization(momentum=0.9, name="norm_features")(ops.concatenate(features, -1))
    logits = layers.Dense(num_classes, name="logits")(layers.Dropout(0.2)(x))
    return keras.Model(windows, logits, name=name)


def _filter_bank(taps: int, bands: int) -> np.ndarray:
    """`(taps, bands)`: windowed cosines that divide the spectrum evenly, for training to refine."""
    time = np.arange(taps)[:, None] - taps // 2
    window = np.cos(np.pi * np.clip(time / min(taps + 1, 4 * bands), -0.5, 0.5)) ** 2
    filters = window * np.cos(np.pi * time * (np.arange(bands) + 0.5) / bands)
    # Large weights change slowly for their size, so the bands outlast the first steps.
    return 4 * filters / np.linalg.norm(filters, axis=0)


def _mean(x: Tensor) -> Tensor:
    return ops.mean(ops.cast(x, "float32"), axis=1)


def _log_power(x: Tensor) -> Tensor:
    # A square overflows float16 from 256 on.
    return ops.log(ops.mean(ops.square(ops.cast(x, "float32")), axis=1) + _LEAST_POWER)

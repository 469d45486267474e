"""The 1D, 3D and depthwise layers. What they share with `WSConv2D` is tested in depth there."""

import keras
import numpy as np
import pytest

from keras_sbn import WSConv1D, WSConv3D, WSDepthwiseConv2D, fold
from tests.layers.test_ws_conv2d import numpy, randomized

CASES = {
    "1d": (WSConv1D, {"filters": 3, "kernel_size": 2}, (2, 5, 4)),
    "3d": (WSConv3D, {"filters": 3, "kernel_size": (2, 1, 3)}, (2, 3, 2, 4, 2)),
    "depthwise": (WSDepthwiseConv2D, {"kernel_size": (3, 2), "depth_multiplier": 2}, (2, 4, 4, 3)),
}


def make(case, **options):
    kind, arguments, shape = CASES[case]
    if options.get("data_format"):
        shape = (shape[0], shape[-1], *shape[1:-1])
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    return randomized(kind(**arguments, **options), shape), x


def reference(x, kernel, bias, gain, depthwise, gamma):
    """One output channel at a time."""
    size, outputs = kernel.shape[:-2], []
    windows = np.lib.stride_tricks.sliding_window_view(x, size, range(1, 1 + len(size)))
    for channel in range(len(bias)):
        if depthwise:
            source, copy = divmod(channel, kernel.shape[-1])
            weights, values = kernel[..., source, copy], windows[:, :, :, source]
        else:
            weights, values = np.moveaxis(kernel[..., channel], -1, 0), windows
        weights = (weights - weights.mean()) / np.sqrt(weights.size * weights.var())
        outputs.append(gamma * gain[channel] * np.tensordot(values, weights, weights.ndim))
    return np.stack(outputs, -1) + bias


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_follow_numpy_and_survive_saving(case, tmp_path):
    layer, x = make(case, gamma=1.5)
    weights = [numpy(weight) for weight in layer.weights]

    def expected():
        return reference(x, *weights, case == "depthwise", 1.5)

    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.layers[0].get_config() == layer.get_config()
    np.testing.assert_allclose(numpy(model(x)), expected(), atol=1e-5)

    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(x, np.ones(expected().shape, "float32"))
    for weight, stepped in zip(weights, model.get_weights(), strict=True):
        for index in np.ndindex(weight.shape):
            start = np.mean((expected() - 1) ** 2)
            weight[index] += 1e-7
            slope = (np.mean((expected() - 1) ** 2) - start) / 1e-7
            weight[index] -= 1e-7
            assert weight[index] - stepped[index] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("1d", {"padding": "causal", "dilation_rate": 2, "activation": "relu"}),
        ("1d", {"padding": "causal", "data_format": "channels_first", "lora_rank": 2}),
        ("3d", {"padding": "same", "strides": 2, "use_bias": False, "use_gain": False}),
        ("depthwise", {"padding": "same", "strides": 2, "depthwise_constraint": "non_neg"}),
        ("depthwise", {"data_format": "channels_first"}),
    ],
)
def test_folding_gives_keras_layer_and_the_same_output(case, options):
    layer, x = make(case, **options)
    (stock,) = fold(keras.Sequential([keras.Input(x.shape[1:]), layer])).layers
    assert f"WS{type(stock).__name__}" == type(layer).__name__
    assert stock.kernel.constraint is None
    np.testing.assert_allclose(numpy(layer(x)), numpy(stock(x)), atol=1e-5)


@pytest.mark.parametrize("case", ["1d", "depthwise"])
def test_mixed_precision_standardizes_before_rounding(case):
    layer, x = make(case, dtype="mixed_float16")
    layer.kernel.assign(numpy(layer.kernel) + 3000)
    expected = reference(x, *map(numpy, layer.weights), case == "depthwise", 1)
    np.testing.assert_allclose(numpy(layer(x)), expected, atol=0.02)


@pytest.mark.one_backend
def test_a_depthwise_filter_of_one_weight_is_only_scaled():
    layer, x = WSDepthwiseConv2D(1, gamma=2.0), np.random.normal(size=(2, 4, 4, 3))
    np.testing.assert_allclose(numpy(layer(x)), 2 * x * numpy(layer.kernel).ravel(), atol=1e-5)

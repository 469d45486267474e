import keras
import numpy as np
import pytest
from keras import ops

from keras_sbn import WSConv2D

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 6, 6, 4)).astype("float32")


def numpy(x):
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")), "float64")


def standardize(kernel, gain=1.0, gamma=1.0, epsilon=1e-4):
    axes = (0, 1, 2)
    fan_in = kernel[..., 0].size
    deviation = np.sqrt(np.maximum(fan_in * kernel.var(axes), epsilon))
    return gamma * gain * (kernel - kernel.mean(axes)) / deviation


def convolve(x, kernel):
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[:2], axis=(1, 2))
    return np.einsum("nhwcij,ijcf->nhwf", windows, kernel)


def randomized(layer, shape=X.shape):
    layer.build(shape)
    rng = np.random.default_rng(1)
    for weight in layer.weights:
        weight.assign(rng.normal(0.5, 1, weight.shape))
    return layer


def as_model(layer):
    return keras.Sequential([keras.Input(X.shape[1:]), layer])


def gradients(layer, target):
    """The gradients of the summed squared error, read off one SGD step."""
    model = as_model(layer)
    model.compile(keras.optimizers.SGD(1.0), lambda y, out: ops.sum((out - y) ** 2)[None])
    before = [numpy(w) for w in layer.trainable_weights]
    model.train_on_batch(X, target)
    return [old - numpy(w) for old, w in zip(before, layer.trainable_weights, strict=True)]


@pytest.mark.parametrize("options", [{}, {"gamma": 1.7}, {"epsilon": 100.0}, {"use_gain": False}])
def test_follows_the_formula_and_leaves_the_kernel_raw(options):
    layer = randomized(WSConv2D(5, 3, **options))
    kernel = numpy(layer.kernel)
    gain = numpy(layer.gain) if layer.use_gain else 1.0
    expected = standardize(kernel, gain, options.get("gamma", 1), options.get("epsilon", 1e-4))
    np.testing.assert_allclose(numpy(layer.standardized_kernel()), expected, atol=1e-6)
    np.testing.assert_allclose(
        numpy(layer(X)), convolve(X, expected) + numpy(layer.bias), atol=1e-5
    )
    np.testing.assert_array_equal(numpy(layer.kernel), kernel)


@pytest.mark.one_backend
@pytest.mark.parametrize("options", [{}, {"gamma": 1.71286}])
def test_a_relu_network_keeps_its_variance(options):
    stack = [WSConv2D(128, 1, activation="relu", **options) for _ in range(8)]
    x = np.random.default_rng(0).normal(size=(4, 8, 8, 128)).astype("float32")
    x = np.maximum(x, 0)
    assert numpy(keras.Sequential(stack)(x)).var() == pytest.approx(x.var(), rel=0.5)
    assert [w.name for w in stack[0].trainable_weights] == ["kernel", "bias", "gain"]


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((6, (3, 2), 2, "same"), {"activation": "relu", "use_bias": False}),
        ((6, 3), {"groups": 2}),
        ((4, 3), {"groups": 4}),
        ((6, 2), {"dilation_rate": 2}),
        ((6, 3), {"data_format": "channels_first"}),
    ],
)
def test_takes_the_arguments_of_conv2d(args, options):
    layer = randomized(WSConv2D(*args, **options))
    plain = randomized(keras.layers.Conv2D(*args, **options))
    plain.kernel.assign(standardize(numpy(layer.kernel), numpy(layer.gain)))
    np.testing.assert_allclose(numpy(layer(X)), numpy(plain(X)), atol=1e-5)


def test_predicts_compiled():
    layer = randomized(WSConv2D(5, 3))
    model = as_model(layer)
    model.compile(jit_compile=True)
    if keras.backend.backend() == "torch":
        # Tracing is what can go wrong here; generating code for it takes half a minute.
        model.compile(jit_compile=False)
        model.call = pytest.importorskip("torch").compile(model.call, backend="aot_eager")
    np.testing.assert_allclose(model.predict_on_batch(X), numpy(layer(X)), atol=1e-5)


def test_gradients_match_finite_differences():
    layer = randomized(WSConv2D(2, 2, gamma=1.5))
    weights = [numpy(w) for w in layer.trainable_weights]
    target = RNG.normal(size=(3, 5, 5, 2)).astype("float32")

    def loss():
        kernel, bias, gain = weights
        return np.sum((convolve(X, standardize(kernel, gain, 1.5)) + bias - target) ** 2)

    for weight, gradient in zip(weights, gradients(layer, target), strict=True):
        for index in np.ndindex(weight.shape):
            start = loss()
            weight[index] += 1e-7
            assert gradient[index] == pytest.approx((loss() - start) / 1e-7, rel=1e-3, abs=1e-3)
            weight[index] -= 1e-7


def test_constant_filters_have_finite_gradients():
    layer = WSConv2D(2, 2, kernel_initializer="ones")
    np.testing.assert_array_equal(numpy(layer(X)), 0)
    kernel, *rest = gradients(layer, np.ones((3, 5, 5, 2), "float32"))
    assert all(np.isfinite(gradient).all() for gradient in (kernel, *rest))
    assert np.abs(kernel).max() > 0


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_standardizes_before_rounding(policy):
    layer = randomized(WSConv2D(5, 3, use_bias=False, dtype=policy))
    layer.kernel.assign(numpy(layer.kernel) + 3000)
    output = layer(X)
    assert keras.backend.standardize_dtype(output.dtype) == layer.compute_dtype
    expected = convolve(X, standardize(numpy(layer.kernel), numpy(layer.gain)))
    np.testing.assert_allclose(numpy(output), expected, atol=0.06)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_lora_is_added_before_standardizing(policy):
    layer = randomized(WSConv2D(5, 3, lora_rank=2, lora_alpha=4, dtype=policy))
    kernel, bias, gain, a, b = (
        numpy({w.name: w for w in layer.weights}[name])
        for name in ("kernel", "bias", "gain", "lora_kernel_a", "lora_kernel_b")
    )
    expected = convolve(X, standardize(kernel + 2 * a @ b, gain)) + bias
    np.testing.assert_allclose(
        numpy(layer(X)), expected, atol=1e-5 if policy == "float32" else 0.02
    )
    assert [w.name for w in layer.non_trainable_weights] == ["kernel"]


@pytest.mark.one_backend
def test_lora_enabled_later_trains_and_clones():
    layer = randomized(WSConv2D(2, 2))
    layer.enable_lora(2)
    names = [w.name for w in layer.trainable_weights]
    steps = dict(zip(names, gradients(layer, np.ones((3, 5, 5, 2), "float32")), strict=True))
    assert np.abs(steps["lora_kernel_b"]).max() > 0
    clone = WSConv2D.from_config(layer.get_config())
    clone.build(X.shape)
    clone.set_weights(layer.get_weights())
    np.testing.assert_array_equal(numpy(clone(X)), numpy(layer(X)))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 1.7, "gain_initializer": "zeros", "epsilon": 50.0, "kernel_regularizer": "l2"},
        {"use_bias": False, "groups": 2},
        {"use_gain": False},
        {"lora_rank": 2},
        {"dtype": "mixed_bfloat16"},
    ],
)
def test_saves_and_reloads(options, tmp_path):
    layer = randomized(WSConv2D(4, 3, **options))
    as_model(layer).save(tmp_path / "model.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "model.keras").layers
    assert loaded.get_config() == layer.get_config()
    np.testing.assert_array_equal(numpy(loaded.kernel), numpy(layer.kernel))
    np.testing.assert_allclose(numpy(loaded(X)), numpy(layer(X)), atol=1e-6)


@pytest.mark.one_backend
def test_weights_saved_with_lora_load_without_it(tmp_path):
    model, plain = as_model(randomized(WSConv2D(4, 3, lora_rank=2))), as_model(WSConv2D(4, 3))
    model.save_weights(tmp_path / "lora.weights.h5")
    plain.load_weights(tmp_path / "lora.weights.h5")
    np.testing.assert_allclose(numpy(plain(X)), numpy(model(X)), atol=1e-6)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["gamma", "epsilon"])
@pytest.mark.parametrize("value", [0, -1.0, float("nan"), float("inf"), "1", None])
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be a positive.*{value}"):
        WSConv2D(4, 3, **{name: value})


@pytest.mark.one_backend
def test_filters_of_one_weight_are_only_scaled(tmp_path):
    model = keras.Sequential([keras.Input((None, None, 1)), layer := WSConv2D(4, 1, gamma=2.0)])
    model.save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras")(X[..., :1])
    np.testing.assert_allclose(numpy(found), 2 * X[..., :1] * numpy(layer.kernel), atol=1e-5)

"""The network of band powers."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_sbn
from keras_sbn.models import band_power_net

X = np.random.default_rng(0).normal(size=(8, 12, 2)).astype("float32")


@pytest.mark.one_backend
@pytest.mark.parametrize("shape", [(8, 1), (24, 8), (50, 8), (128, 6), (256, 1), (1000, 22)])
def test_it_is_small_for_ordinary_windows(shape):
    network = band_power_net(shape, 9)
    assert network.output_shape == (None, 9)
    assert network.count_params() < 20_000


@pytest.mark.one_backend
@pytest.mark.parametrize("time", [7, None])
def test_a_short_window_is_refused(time):
    with pytest.raises(ValueError, match="at least 8 time steps"):
        band_power_net((time, 3), 2)


@pytest.mark.one_backend
def test_the_first_features_are_each_channels_log_power():
    network = band_power_net((12, 2), 3)
    features = keras.Model(network.input, network.get_layer("norm_features").input)
    wanted = np.log((X**2 / 1.001).mean(axis=1) + 1e-3)
    assert_allclose(features.predict_on_batch(X)[:, :2], wanted, atol=1e-5)


def test_it_stays_finite_on_a_dead_channel_and_a_spike_under_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    network = band_power_net((12, 2), 3)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile("sgd", loss, jit_compile=False)
    assert np.isfinite(network.train_on_batch(X * [1, 0], np.arange(8) % 3))
    assert all(np.isfinite(weight).all() for weight in network.get_weights())
    assert np.isfinite(network.predict_on_batch(X * [1000, 0])).all()


@pytest.mark.one_backend
def test_it_folds_and_reloads_without_this_package(tmp_path):
    network = band_power_net((12, 2), 3)
    keras_sbn.fold(keras_sbn.ContextModel(network, ["a"]), "a").save(tmp_path / "folded.keras")
    loaded = keras.saving.load_model(tmp_path / "folded.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in loaded.layers)
    assert_allclose(loaded.predict_on_batch(X), network.predict_on_batch(X), atol=1e-4)

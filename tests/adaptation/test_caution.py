"""`adapt` holds back, or `fit` refuses, where a context's targets could pass for an offset."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

from keras_sbn import ContextModel
from keras_sbn.adaptation.targets import class_steadiness
from tests.adaptation.cases import accuracy, first_layer, predict, subject, trained

pytestmark = pytest.mark.one_backend


def patients(seed, rows, share):
    """Every site has the same sensors. Only the share of ill patients differs."""
    random = np.random.default_rng(seed)
    y = (random.random(rows) < share).astype(int)
    return (random.normal(size=(rows, 8)) + y[:, None]).astype("float32"), y


def screening(shares):
    """Bayes's rule for such patients, behind a norm that holds their statistics."""
    x, y = map(
        np.concatenate, zip(*(patients(i, 256, s) for i, s in enumerate(shares)), strict=True)
    )
    stack = [keras.Input((8,)), layers.BatchNormalization(epsilon=0), layers.Dense(1, "sigmoid")]
    network, odds = keras.Sequential(stack), np.log(y.mean() / (1 - y.mean()))
    network.set_weights(
        [x.std(0), x.mean(0), x.mean(0), x.var(0), np.ones((8, 1)), odds - np.array([4.0])]
    )
    model = ContextModel(network, range(len(shares)))
    model.set_reference(x, y, np.arange(len(y)) // 256)
    return model


def recalls(model, context):
    x, y = patients(9, 2048, 0.5)
    is_ill = predict(model, x, context)[:, 0] > 0.5
    return np.array([1 - is_ill[y == 0].mean(), is_ill[y == 1].mean()])


@pytest.mark.parametrize("shares", [(0.1, 0.1, 0.1), (0.1, 0.4, 0.8)])
def test_another_class_mix_is_not_taken_for_an_offset(shares):
    model = screening(shares)
    for share in 0.02, 0.3, 0.6, 0.95:
        model.adapt(patients(7, 128, share)[0], "ward")
        assert (recalls(model, "ward") > recalls(model, None) - 0.05).all()


def test_a_gross_shift_is_undone_even_where_class_mixes_are_unsteady():
    model, (x, y) = screening((0.1, 0.4, 0.8)), patients(7, 256, 0.4)
    model.adapt(50 * x[:128] + 300, "other units")
    assert np.mean((predict(model, 50 * x + 300, "other units")[:, 0] > 0.5) == y) > 0.85


def test_steadiness_allows_for_chance():
    random = np.random.default_rng(0)
    assert class_steadiness(random.multinomial(40, [0.1] * 10, size=8)) > 0.9
    counts = np.array([[8000, 2000], [5000, 5000], [2000, 8000]])
    assert class_steadiness(counts) == pytest.approx(1 - 2 * 0.3, abs=0.01)


def levels(spread, **options):
    random, who = np.random.default_rng(0), np.arange(256) % 4
    y = (spread * np.array([-1, -0.3, 0.3, 1])[who] + random.normal(size=256)).astype("float32")
    x = (y[:, None] + 0.3 * random.normal(size=(256, 4))).astype("float32")
    network = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(1)])
    network.layers[0].set_weights([np.ones(4), np.zeros(4), x.mean(0), x.var(0)])
    model = ContextModel(network, range(4), **options)
    model.compile("sgd", "mse", jit_compile=False)
    return model, x, y, who


@pytest.mark.parametrize("method", ["fit", "set_reference"])
def test_a_regression_whose_level_differs_by_context_is_refused_at_once(method):
    model, x, y, who = levels(3)
    with pytest.raises(ValueError, match="differ in their mean target"):
        getattr(model, method)(x, y, context=who)
    assert model.optimizer.iterations.numpy() == 0


def test_a_regression_adapts_if_levels_are_alike_and_keeps_them_if_each_has_its_own():
    for spread, options, kept in (0, {}, 0), (3, {"per_context_affine": True}, 2):
        model, x, y, who = levels(spread, **options)
        model.set_reference(x, y, who)
        model.adapt(x + 2, "new")
        moved = model.get_context("new")["0/moving_mean"] - x.mean(0)
        assert_allclose(2 - moved, kept, atol=0.25)


def test_without_a_reference_it_moves_only_for_gross_shifts_and_never_a_frozen_layer():
    model, x, _, _ = levels(0)
    with pytest.warns(UserWarning, match="no reference"):
        assert model.adapt(x[x[:, 0] > 0.5], "new").shift < 0.1
    model.network.trainable = False
    with pytest.raises(ValueError, match="need not be those of the data"):
        model.adapt(x, "new")


def test_one_wild_row_after_a_restart_changes_nothing():
    model, (x, _) = trained(), subject(16, 256, spread=5)
    model.update(x, "stream")
    restarted, before = pickle.loads(pickle.dumps(model)), predict(model, x, "stream")
    with pytest.raises(ValueError, match="far outside its earlier ones"):
        restarted.update(np.full((1, 6), 1e4), "stream")
    restarted.update(np.vstack([x[:1], np.full((2, 6), 1e4)]), "stream")
    assert_allclose(first_layer(restarted, "stream"), first_layer(model, "stream"), rtol=0.05)
    assert np.mean(predict(restarted, x, "stream").argmax(1) == before.argmax(1)) > 0.98


def test_a_stream_recovers_from_a_run_of_fill_values():
    model, (x, y) = trained(), subject(16, 384, spread=5)
    model.update(x[:288], "stream")
    for rows in *[np.full((48, 6), 9.97e36)] * 12, x[288:]:
        model.update(rows, "stream")
        assert accuracy(model, x, y, "stream") > 0.9


def test_where_offsets_dwarf_the_classes_no_context_is_taken_for_one_class():
    def rows(offset):
        y = np.arange(64) % 2
        return (2 * y + offset + 0.3 * np.random.normal(size=64))[:, None], y

    x, y = map(np.concatenate, zip(*map(rows, (0, 6, 12, 18)), strict=True))
    stack = [keras.Input((1,)), layers.BatchNormalization(), layers.Dense(1, "sigmoid")]
    model = ContextModel(keras.Sequential(stack), range(4))
    model.compile(keras.optimizers.Adam(0.2), "binary_crossentropy", jit_compile=False)
    model.fit(x, y, context=np.arange(256) // 64, batch_size=128, epochs=10, verbose=0)
    for offset in 3, 9, 15:
        x, y = rows(offset)
        model.adapt(x, "new")
        assert np.mean((predict(model, x, "new")[:, 0] > 0.5) == y) > 0.95


def test_a_far_quieter_sensor_gets_its_own_scale():
    model, (x, y) = trained(), subject(11, 192, spread=0.3)
    model.adapt(x[:96] / 8, "quiet")
    assert accuracy(model, x[96:] / 8, y[96:], "quiet") > 0.95
    assert_allclose(first_layer(model, "quiet")[1], x[:96].var(0) / 64, rtol=0.6)


def test_one_long_update_in_class_order_sees_every_class():
    model, (x, y) = trained(), subject(19, labels=np.arange(600) // 200, spread=5)
    model.update(x, "stream")
    assert accuracy(model, x, y, "stream") > 0.9


def test_one_class_of_signals_does_not_pass_for_a_gain_under_a_lone_norm():
    random, y = np.random.default_rng(0), np.arange(384) % 2
    x = (random.normal(size=(384, 32, 1)) * (1 + 3 * y[:, None, None])).astype("float32")
    inputs = keras.Input((32, 1))
    network = keras.Model(inputs, layers.Dense(1)(keras.ops.mean(keras.ops.abs(inputs), axis=1)))
    network.set_weights([np.array([[8.0]]), np.array([-16.0])])
    model = ContextModel(network, range(3), input_axis=-1)
    model.set_reference(x, y, np.arange(384) // 128)
    model.adapt(1.5 * x[y == 1][:32], "new")
    assert np.mean((predict(model, 1.5 * x, "new")[:, 0] > 0) == y) > 0.95

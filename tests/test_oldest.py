"""Each feature once, from end to end. `nox -s oldest` runs this on the oldest versions."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_sbn
from keras_sbn import federated

pytestmark = pytest.mark.one_backend

Y, IDS = np.arange(96) % 2, np.arange(96) // 32
NOISE = np.random.default_rng(0).normal(0, 0.3, (96, 4))
X = (NOISE + 2 * Y[:, None] + 0.5 * IDS[:, None]).astype("float32")
LOSS = "sparse_categorical_crossentropy"


def network():
    norm = layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((4,)), norm, layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.SGD(0.5), LOSS)
    return model


def accuracy(outputs):
    return np.mean(np.argmax(outputs, axis=1) == Y)


def test_a_context_model_trains_adapts_reloads_and_folds(tmp_path):
    model = keras_sbn.ContextModel(network(), ["a", "b", "c"])
    model.compile(keras.optimizers.SGD(0.5), LOSS)
    model.fit(X, Y, context=np.array(["a", "b", "c"])[IDS], epochs=3, verbose=0)
    model.adapt(X + 0.5, context="new")
    model.update(X + 0.5, context="new")
    expected = model.predict(X + 0.5, context="new", verbose=0)
    assert accuracy(expected) > 0.9

    model.save(tmp_path / "model.keras")
    folded = keras_sbn.fold(keras.saving.load_model(tmp_path / "model.keras"), "new")
    np.testing.assert_allclose(folded.predict(X + 0.5, verbose=0), expected, atol=1e-4)


def test_a_converted_model_trains_with_adamatch():
    model = keras_sbn.AdaMatch(
        keras_sbn.convert(network(), 2), 6, weak=layers.Identity(), strong=layers.GaussianNoise(0.1)
    )
    model.compile(keras.optimizers.SGD(0.5))
    model.fit(keras_sbn.DomainBatches(X, Y, X + 1, batch_size=16), verbose=0)
    assert accuracy(model.predict(X + 1, verbose=0)) > 0.9


def test_a_federated_run_learns():
    strategy = federated.Strategy("fedbn")
    model = strategy.prepare(network())
    model.compile(keras.optimizers.SGD(0.5), LOSS)
    clients = {name: federated.Client(X[i::3], Y[i::3]) for i, name in enumerate("ab")}
    run = federated.Simulation(model, clients, strategy, rounds=6)
    run.run()
    assert accuracy(run.model_for("a").predict(X, verbose=0)) > 0.9

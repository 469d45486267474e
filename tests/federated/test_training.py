"""The mathematics of each strategy, against NumPy and plain `fit`, on every backend."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn.federated import Client, Simulation, Strategy
from tests.federated.cases import assert_weights, clients, compiled, data, with_bn
from tests.optimizers.test_adaptive_gradient_clipping import clipped


def linear_gradients(weights, x, y):
    """Of the mean squared error of `x @ kernel + bias`."""
    error = 2 * (x @ weights[0] + weights[1] - y) / y.size
    return [x.T @ error, error.sum(0)]


def test_one_client_equals_central_training():
    def make():
        optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        return compiled(layers.BatchNormalization(), optimizer=optimizer)

    (x, y), weight = data(1, rows=6), np.linspace(0.5, 2, 6, dtype="float32")
    central, model = make(), make()
    history = central.fit(x, y, 4, sample_weight=weight, epochs=3, shuffle=False, verbose=0)
    client = Client(x, y, sample_weight=weight, shuffle=False)
    run = Simulation(model, {"only": client}, "fedavg", rounds=1, local_epochs=3, batch_size=4)
    run.run()
    assert_weights(model.get_weights(), central.get_weights(), atol=1e-6)
    assert run.history[0]["loss"] == pytest.approx(np.mean(history.history["loss"]), rel=1e-5)


@pytest.mark.parametrize(("name", "mu"), [("fedavg", 0), ("fedprox", 0.7)])
def test_rounds_follow_numpy(name, mu):
    """With momentum, which would show any optimizer state that passed between clients."""
    sets = {"small": data(0, rows=2), "large": data(1, rows=5)}
    model = compiled(optimizer=keras.optimizers.SGD(0.05, momentum=0.9))
    expected = model.get_weights()
    for _ in range(3):
        mean = [0, 0]
        for x, y in sets.values():
            weights, speeds = list(expected), [0, 0]
            for row in range(len(x)):
                for i, gradient in enumerate(linear_gradients(weights, x[[row]], y[[row]])):
                    speeds[i] = 0.9 * speeds[i] - 0.05 * (
                        gradient + mu * (weights[i] - expected[i])
                    )
                    weights[i] = weights[i] + speeds[i]
            mean = [total + len(x) / 7 * w for total, w in zip(mean, weights, strict=True)]
        expected = mean

    sites = {site: Client(x, y, shuffle=False) for site, (x, y) in sets.items()}
    strategy = Strategy(name, **({"mu": mu} if mu else {}))
    Simulation(model, sites, strategy, rounds=3, batch_size=1).run()
    assert_weights(model.get_weights(), expected, atol=1e-5)


def test_fedwon_clips_all_but_the_classifier_and_leaves_the_model_as_compiled(tmp_path):
    model = compiled(layers.Dense(4))
    optimizer, start = model.optimizer, model.get_weights()
    steps = {}
    # One model for both: neither may run what the other compiled.
    for threshold in (None, 0.05):
        model.set_weights(start)
        Simulation(model, clients("a"), Strategy("fedwon", clipping=threshold), rounds=1).run()
        steps[threshold] = [(a - b) / 0.1 for a, b in zip(start, model.get_weights(), strict=True)]
    expected = [clipped(g, w, 0.05) for g, w in zip(steps[None][:2], start, strict=False)]
    assert not np.allclose(expected[0], steps[None][0], atol=0.01)
    assert_weights(steps[0.05], expected + steps[None][2:], atol=1e-5)
    assert model.optimizer is optimizer
    model.save(tmp_path / "model.keras")
    assert type(keras.saving.load_model(tmp_path / "model.keras").optimizer) is type(optimizer)


def test_fixbn_trains_gamma_and_beta_on_fixed_statistics():
    norm = layers.BatchNormalization(momentum=0.5)
    model, (x, y) = compiled(keras.Sequential([norm])), data(2)
    run = Simulation(model, {"a": Client(x, y)}, "fixbn", rounds=2)
    run.run(until=1)
    gamma, beta, mean, variance, kernel, bias = model.get_weights()
    np.testing.assert_allclose(mean, x.mean(0) / 2, atol=1e-6)

    run.run()
    standard = (x - mean) / np.sqrt(variance + norm.epsilon)
    back = 2 * ((gamma * standard + beta) @ kernel + bias - y) / y.size @ kernel.T
    expected = [gamma - 0.1 * (back * standard).sum(0), beta - 0.1 * back.sum(0)]
    assert_weights(norm.get_weights()[:2], expected, atol=1e-5)
    assert_weights(norm.get_weights()[2:], [mean, variance])
    assert norm.trainable and len(model.trainable_weights) == 4


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    def start(seed, checkpoint):
        options = {"rounds": 4, "batch_size": 4, "fraction": 0.67, "checkpoint": checkpoint}
        return Simulation(with_bn(seed), clients("a", "b", "c"), "fedbn", **options)

    whole = start(0, tmp_path / "whole.npz")
    whole.run(until=2)
    (tmp_path / "copy.npz").write_bytes((tmp_path / "whole.npz").read_bytes())
    whole.run()
    resumed = start(1, tmp_path / "copy.npz")  # other initial weights and dropout seeds
    assert len(resumed.history) == 2
    resumed.run()
    assert resumed.history == whole.history
    for name in "abc":
        assert_weights(resumed.model_for(name).get_weights(), whole.model_for(name).get_weights())


def test_a_client_that_raises_leaves_the_others_as_they_would_be():
    model, good = with_bn(), clients("a", "c")
    start = model.get_weights()
    Simulation(model, good, "fedavg", rounds=2).run()
    expected = model.get_weights()
    model.set_weights(start)
    broken = Client(np.ones((8, 5), "float32"), data(0)[1])
    run = Simulation(model, {**good, "b": broken}, "fedavg", rounds=2)
    with pytest.warns(UserWarning, match="Round [12] left out client 'b'"):
        run.run()
    assert [record["clients"] for record in run.history] == [["a", "c"]] * 2
    assert_weights(model.get_weights(), expected)


def test_one_compiled_step_serves_all_clients_and_rounds():
    calls = []

    def loss(y, predicted):
        calls.append(1)
        return keras.losses.mean_squared_error(y, predicted)

    model = compiled()
    model.compile("sgd", loss)
    run = Simulation(model, clients(*"abcd"), "fedprox", rounds=3)
    run.run(until=1)
    traced = len(calls)
    run.model_for("a")
    run.run()
    is_eager = keras.backend.backend() == "torch"
    assert len(calls) - traced == (8 if is_eager else 0)
    assert is_eager or traced < 4


def test_mixed_precision_keeps_its_loss_scaling():
    results = []
    for policy in ("float32", "mixed_float16"):
        keras.config.set_dtype_policy(policy)
        model = compiled(layers.Dense(4))
        if policy != "float32":
            model.compile(
                keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0), "mse"
            )
        Simulation(model, clients("a", "b"), Strategy("fedwon", clipping=0.1), rounds=2).run()
        results.append(model.get_weights())
    assert_weights(*results, atol=2e-3)


def test_mixed_precision_finds_its_loss_scale_within_one_batch():
    results = []
    for policy in ("float32", "mixed_float16"):
        keras.config.set_dtype_policy(policy)
        model, sites = compiled(layers.Dense(4)), clients("a", "b", "c")
        sites["a"].y *= 50  # At the initial scale, its only step overflows.
        sites["c"].x[0] = np.nan
        run = Simulation(model, sites, Strategy("fedwon", clipping=0.1), rounds=1)
        with pytest.warns(UserWarning, match="client 'c': .*NaN or inf"):
            run.run()
        results.append(model.get_weights())
    assert_weights(*results, atol=1e-2)


def test_the_model_works_after_the_last_client_fails():
    model, sites = with_bn(), clients("a")
    sites["b"] = Client(np.ones((8, 5), "float32"), sites["a"].y)
    with pytest.warns(UserWarning, match="client 'b'"):
        (run := Simulation(model, sites, "fedavg", rounds=1)).run()
    assert_weights(run.model_for("a").get_weights(), model.get_weights())
    assert np.isfinite(model.evaluate(*data(0), verbose=0))


def test_a_dataset_trains_like_its_arrays():
    x, y = data(0)

    class Halves(keras.utils.PyDataset):
        num_batches = 2

        def __getitem__(self, i):
            return x[4 * i : 4 * i + 4], y[4 * i : 4 * i + 4]

    model, results = compiled(), []
    start = model.get_weights()
    for client in (Client(Halves(), num_samples=8), Client(x, y, shuffle=False)):
        model.set_weights(start)
        Simulation(model, {"a": client}, "fedavg", rounds=2, batch_size=4).run()
        results.append(model.get_weights())
    assert not np.allclose(results[0][0], start[0])
    assert_weights(*results, atol=1e-6)

"""Choosing clients, faults, memory and bad input."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn.federated import Client, Simulation, Strategy
from keras_sbn.federated.training import Trainer
from tests.federated.cases import assert_weights, clients, compiled, data, with_bn

pytestmark = pytest.mark.one_backend


def test_a_seeded_fraction_of_thirty_clients_trains():
    devices = {f"device {i}": Client(*data(0, rows=1)) for i in range(30)}

    def chosen(seed, fraction, order=1):
        sites = dict(list(devices.items())[::order])
        run = Simulation(compiled(), sites, "fedavg", rounds=2, fraction=fraction, seed=seed)
        run.run(verbose=False)
        return [record["clients"] for record in run.history]

    first, second = chosen(0, 0.1)
    assert len(set(first)) == len(set(second)) == 3 and first != second
    assert chosen(0, 0.1, order=-1) == [first, second] != chosen(1, 0.1)
    assert [len(names) for names in chosen(0, 0.001)] == [1, 1]


def test_the_seed_sets_the_order_of_rows():
    def weights(seed):
        model = compiled()
        Simulation(model, clients("a"), "fedavg", rounds=1, batch_size=2, seed=seed).run()
        return model.get_weights()[0]

    assert np.array_equal(weights(0), weights(0)) and not np.allclose(weights(0), weights(1))


def test_memory_does_not_grow_with_stateless_clients():
    model = compiled(layers.Dense(300), layers.Dense(300), optimizer=keras.optimizers.SGD(1e-3))
    peaks = []
    for count in (2, 3, 8):  # the first warms up
        devices = {str(i): Client(*data(0)) for i in range(count)}
        run = Simulation(model, devices, "fedavg", rounds=1)
        tracemalloc.start()
        run.run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    size = 4 * model.count_params()
    assert peaks[1] > size and peaks[2] - peaks[1] < size


KERNEL = "1.Dense.0"
FAULTS = {
    "nan": (lambda u: u.weights[KERNEL].fill(np.nan), "'1.Dense.0' holds NaN or inf"),
    "inf": (lambda u: u.weights[KERNEL].fill(np.inf), "holds NaN or inf"),
    "shape": (lambda u: u.weights.update({KERNEL: np.ones((1, 2))}), r"\(1, 2\), not \(3, 2\)"),
    "dtype": (lambda u: u.weights.update({KERNEL: np.full((3, 2), "x")}), "dtype <U1"),
    "missing": (lambda u: u.weights.pop(KERNEL), "missing, first '1.Dense.0'"),
    "extra": (lambda u: u.weights.update(more=np.ones(1)), "unexpected, first 'more'"),
    "loss": (lambda u: setattr(u, "loss", np.nan), "training loss is NaN"),
    **{
        f"count {count}": (lambda u, n=count: setattr(u, "num_samples", n), "sample count")
        for count in (0, 2.5, True, 10**12)
    },
}


@pytest.fixture(scope="module")
def without_b():
    run = Simulation(
        with_bn(), {k: v for k, v in clients(*"abc").items() if k != "b"}, "fedbn", rounds=1
    )
    run.run()
    return run.model_for("c").get_weights()


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unusable_update_is_rejected_by_name(fault, without_b, monkeypatch):
    (spoil, reason), train = FAULTS[fault], Trainer.train

    def spoiled(self, name, *args):
        update, local = train(self, name, *args)
        if name == "b":
            spoil(update)
        return update, local

    monkeypatch.setattr(Trainer, "train", spoiled)
    run = Simulation(with_bn(), clients(*"abc"), "fedbn", rounds=1)
    with pytest.warns(UserWarning, match=f"Round 1 left out client 'b': .*{reason}"):
        run.run()
    assert list(run.history[0]["rejected"]) == ["b"]
    assert_weights(run.model_for("c").get_weights(), without_b)
    a, b, c = (run.model_for(name).get_weights()[2] for name in "abc")
    np.testing.assert_allclose(b, (a + c) / 2, atol=1e-6)  # nothing is kept of its training


@pytest.mark.parametrize("strategy", ["fedavg", "standalone"])
def test_a_round_without_a_usable_update_is_an_error_and_loses_nothing(strategy):
    model, sites = with_bn(), clients("a", "b")
    run = Simulation(model, sites, strategy, rounds=2)
    run.run(until=1)
    expected = run.model_for("a").get_weights()
    for client in sites.values():
        client.x[0] = np.nan
    message = r"(?s)Round 2 has no usable update.*'a'.*NaN.*'b'.*NaN"
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=message):
        run.run()
    assert len(run.history) == 1 and all(np.isfinite(w).all() for w in model.get_weights())
    assert_weights(run.model_for("a").get_weights(), expected)


def test_evaluate_scores_each_client_with_its_own_weights():
    sites = {name: Client(*data(i), validation_data=data(i + 5)) for i, name in enumerate("ab")}
    run = Simulation(compiled(), {**sites, "c": Client(*data(2))}, "standalone", rounds=1)
    run.run()
    scores = run.evaluate()
    assert list(scores) == ["a", "b"]
    for name, client in sites.items():
        (x, y), (kernel, bias) = client.validation_data, run.model_for(name).get_weights()
        assert scores[name]["loss"] == pytest.approx(np.mean((x @ kernel + bias - y) ** 2), 1e-5)


def test_the_rate_can_change_between_rounds():
    model = compiled()
    run = Simulation(model, clients("a"), "fedprox", rounds=2)
    run.run(until=1)
    expected, model.optimizer.learning_rate = model.get_weights(), 0.0
    run.run()
    assert_weights(model.get_weights(), expected)


def test_a_new_optimizer_takes_over_between_rounds():
    model = compiled()
    run = Simulation(model, clients("a"), "fedavg", rounds=2)
    run.run(until=1)
    expected = model.get_weights()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    run.run()
    assert_weights(model.get_weights(), expected)


def test_a_checkpoint_past_the_last_round_is_refused(tmp_path):
    Simulation(compiled(), clients("a"), "fedavg", rounds=2, checkpoint=tmp_path / "run").run()
    with pytest.raises(ValueError, match="`rounds` must be at least the 2"):
        Simulation(compiled(), clients("a"), "fedavg", rounds=1, checkpoint=tmp_path / "run")


def test_layer_normalization_of_one_channel_is_refused():
    model = compiled(layers.Dense(1), layers.BatchNormalization(name="lone"))
    with pytest.raises(ValueError, match="'lone', which has one channel"):
        Strategy("fedavg-ln").prepare(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rounds": 0}, "`rounds` must be a positive integer"),
        ({"batch_size": 0.5}, "`batch_size` must be a positive integer"),
        ({"fraction": 10}, "`fraction` must be above 0, at most 1.*10"),
        ({"seed": -1}, "`seed` must be an integer.*-1"),
        ({"clients": {}}, "`clients` must have at least one name"),
        ({"clients": {1: Client(*data(0))}}, r"non-empty string. Received: \[1\]"),
        ({"clients": [data(0)]}, "`clients` must map each name to a `Client`"),
        ({"model": "net"}, "`model` must be a Keras model"),
    ],
)
def test_bad_arguments(arguments, message):
    good = {"model": compiled(), "clients": clients("a"), "strategy": "fedavg", "rounds": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        Simulation(**good | arguments)


def test_a_model_that_is_not_ready():
    def simulate(model):
        Simulation(model, clients("a"), "fedavg", rounds=1).run()

    with pytest.raises(ValueError, match="must be built"):
        simulate(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(ValueError, match="must be compiled"):
        simulate(keras.Sequential([keras.Input((3,)), layers.Dense(2)]))
    used = compiled()
    used.fit(*data(0), verbose=0)
    with pytest.raises(ValueError, match=r"taken 1 steps\. Compile `model` with a new optimizer"):
        simulate(used)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((4, 3)), "y": np.ones(3)}, r"same number of rows.*\(4, 3\).*\(3,\)"),
        ({"x": np.ones((0, 3))}, "at least one"),
        ({"x": np.ones((4, 3)), "num_samples": 0}, "`num_samples` must be a positive integer"),
        ({"x": keras.utils.PyDataset()}, "give `num_samples`"),
        ({"x": iter([]), "num_samples": 1}, "must not be an iterator"),
        ({"x": np.ones(1), "validation_data": [np.ones(1)]}, "`validation_data` must be"),
    ],
)
def test_bad_clients(arguments, message):
    with pytest.raises(ValueError, match=message):
        Client(**arguments)

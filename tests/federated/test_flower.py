"""The real `ClientApp` and `FlowerServer`, joined by a grid in this process that can misbehave."""

import itertools
import os
import shutil

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn.federated import Client, FlowerServer, Simulation, Strategy, flower_client_app
from tests.federated.cases import assert_weights, by_context, compiled, data, with_bn, with_sbn

pytestmark = pytest.mark.flower
flwr = pytest.importorskip("flwr.app")


@pytest.fixture(autouse=True)
def _as_in_a_server_app(monkeypatch):
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("run_id", "node_id", "task_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)


def sites(names):
    return {name: Client(*data(ord(name) % 3), validation_data=data(5)) for name in names}


class Grid:
    """`tamper(name, reply)` may return another reply to a train message, or None for none."""

    def __init__(self, folder, names, make_model):
        self.folder, self.nodes = folder, dict(enumerate(names, start=10))
        self.app = flower_client_app(lambda c: (make_model(), sites(names)[c.node_config["name"]]))
        self.tamper = lambda name, reply: reply
        self.traffic, self.ids, self.waited = [], itertools.count(), 0

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout):
        replies = []
        for message in reversed(messages):
            message.metadata.__dict__["_message_id"] = str(next(self.ids))
            node = message.metadata.dst_node_id
            if self.nodes[node] is None:  # It is online, but never answers.
                self.waited += timeout
                continue
            config = {"name": self.nodes[node], "state": str(self.folder)}
            try:
                reply = self.app(message, flwr.Context(1, node, config, flwr.RecordDict(), {}))
            except Exception as error:
                reply = flwr.Message(flwr.Error(2, str(error)), reply_to=message)
            if message.metadata.message_type == "train":
                reply = self.tamper(self.nodes[node], reply)
            replies += [] if reply is None else [reply]
        self.traffic += replies
        return replies


def test_sites_keep_their_state_through_a_lost_reply_and_a_restart(tmp_path):
    model, options = with_bn(seed=1), {"rounds": 3, "batch_size": 4}
    grid = Grid(tmp_path, "ab", lambda: model)
    path = tmp_path / "server.npz"
    server = FlowerServer(grid, with_bn(), ["b", "a"], "fedbn", checkpoint=path, **options)
    server.run(until=1)
    # Site b trains in round 2, but is not heard, so it must not go on from there.
    grid.tamper = lambda name, reply: None if name == "b" else reply
    with pytest.warns(UserWarning, match="Round 2 left out client 'b': no reply within 3600 s"):
        server.run(until=2)
    grid.tamper, grid.nodes = lambda name, reply: reply, {21: "b", 22: "a"}
    server = FlowerServer(grid, with_bn(2), ["a", "b"], "fedbn", checkpoint=path, **options)
    server.run()
    scores = server.evaluate()

    clients = sites("ab")
    expected, x = Simulation(with_bn(), clients, "fedbn", **options), clients["b"].x
    expected.run(until=1)
    clients["b"].x = x * np.nan
    with pytest.warns(UserWarning):
        expected.run(until=2)
    clients["b"].x = x
    expected.run()
    assert scores == expected.evaluate()
    assert [server.history[i] for i in (0, 2)] == [expected.history[i] for i in (0, 2)]
    assert "val_loss" in server.history[0]
    for name in "ab":
        model.load_weights(tmp_path / name / "model.weights.h5")
        assert_weights(model.get_weights(), expected.model_for(name).get_weights())
        assert [path.name for path in (tmp_path / name).glob("*/*")] == ["round-3.npz"]
    sent = {key for reply in grid.traffic for key in reply.content.get("weights", ())}
    assert sent == {"1.Dense.0", "1.Dense.1"}

    shutil.rmtree(tmp_path / "a")
    with pytest.warns(UserWarning, match="client 'a': .*local weights of round 3 are gone"):
        assert list(server.evaluate()) == ["b"]


@pytest.mark.parametrize(
    "strategy", [Strategy("fedwon", clipping=0.01), Strategy("fedwon", clipping=None)], ids=repr
)
def test_a_strategys_options_reach_the_sites(strategy, tmp_path):
    model, expected = compiled(layers.Dense(2)), compiled(layers.Dense(2))
    grid = Grid(tmp_path, "a", lambda: compiled(layers.Dense(2), seed=1))
    FlowerServer(grid, model, ["a"], strategy, rounds=1).run()
    Simulation(expected, sites("a"), strategy, rounds=1).run()
    assert_weights(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("strategy", ["standalone", Strategy("fixbn", freeze_after=0)], ids=repr)
def test_sharing_nothing_and_fixed_statistics(strategy, tmp_path):
    model = with_bn(seed=1)
    server = FlowerServer(Grid(tmp_path, "a", lambda: model), with_bn(), ["a"], strategy, rounds=1)
    expected = Simulation(with_bn(), sites("a"), strategy, rounds=1)
    server.run()
    expected.run()
    assert server.evaluate() == expected.evaluate()


def test_the_server_waits_for_a_site_that_a_later_round_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    expected = Simulation(compiled(), sites("ab"), "fedavg", rounds=1, fraction=0.5)
    expected.run()
    grid = Grid(tmp_path, "ab", compiled)
    early = [node for node, name in grid.nodes.items() if name in expected.history[0]["clients"]]
    answers = [early, list(grid.nodes)]
    grid.get_node_ids = lambda: answers.pop(0)
    FlowerServer(grid, compiled(), ["a", "b"], "fedavg", rounds=1, fraction=0.5).run()
    assert answers == []


def test_a_wrong_loader_does_not_send_the_sites_data(tmp_path):
    grid = Grid(tmp_path, "a", compiled)
    grid.app = flower_client_app(lambda context: (compiled(), data(0)))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"Sequential, tuple$"):
        FlowerServer(grid, compiled(), ["a"], "fedavg", rounds=1).run()


def test_each_fault_names_its_site_and_the_round_goes_on(tmp_path):
    def tamper(name, reply):
        weights = reply.content["weights"]
        match name:
            case "b":
                weights["0.Dense.1"] = flwr.Array(np.full(2, np.nan, "float32"))
            case "c":
                weights["0.Dense.1"] = flwr.Array(np.ones(3, "float32"))
            case "d":
                reply.content["metrics"]["num-examples"] = -1
            case "e":
                weights["0.Dense.1"] = flwr.Array("float32", (2,), "numpy.ndarray", b"garbage")
            case "f":
                del reply.content["metrics"]
            case "g":
                return None
        return reply

    model, expected, site_model = compiled(), compiled(), compiled(seed=1)
    grid = Grid(tmp_path, "abcdefgza", lambda: site_model)
    grid.tamper = tamper
    server = FlowerServer(grid, model, list("abcdefgh"), "fedavg", rounds=2, timeout=0.01)
    with pytest.warns(UserWarning) as caught:
        server.run(until=1)
    reasons = {
        "b": "NaN", "c": "shape (3,)", "d": "sample count", "e": "cannot be read",
        "f": "cannot be read", "g": "no reply", "h": "not connected",
    }  # fmt: skip
    rejected = server.history[0]["rejected"]
    assert list(rejected) == list(reasons) and all(reasons[n] in rejected[n] for n in reasons)
    text = " ".join(str(warning.message) for warning in caught)
    assert "'z' is not in `clients`" in text and "Node 18 has the name of an earlier one" in text
    Simulation(expected, sites("a"), "fedavg", rounds=1).run()
    assert_weights(model.get_weights(), expected.get_weights())

    grid.nodes, grid.tamper = {30: "a"}, lambda name, reply: reply
    site_model = keras.Sequential([keras.Input((3,)), layers.Dense(5)])
    message = (
        "(?s)Round 2 has no usable update.*'a': it failed: The site's model is not the server's"
    )
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=message):
        server.run()


@pytest.mark.parametrize("strategy", ["fedavg", "silobn"])
def test_rows_per_context_reach_the_server_and_are_checked(strategy, tmp_path):
    model, expected, site_model = with_sbn(), with_sbn(), with_sbn()
    grid = Grid(tmp_path, "ab", None)
    grid.app = flower_client_app(lambda c: (site_model, by_context()[c.node_config["name"]]))
    server = FlowerServer(grid, model, ["a", "b"], strategy, rounds=2)
    server.run(until=1)
    Simulation(expected, by_context(), strategy, rounds=1).run()
    shared = Strategy(strategy).shared_weights
    assert_weights(*([weight.numpy() for weight in shared(each)] for each in (model, expected)))
    assert np.isnan(model.layers[2].moving_mean.numpy()).all() == (strategy == "silobn")

    def tamper(name, reply):
        if name == "a":
            del reply.content["rows"]
        else:
            (key,) = reply.content["rows"]
            reply.content["rows"][key] = flwr.Array(np.full(4, np.nan))
        return reply

    grid.tamper = tamper
    message = "(?s)'a': among its counts of rows per context.*'b': its rows per context"
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=message):
        server.run()


@pytest.mark.filterwarnings("ignore:A client had fewer batches")
def test_a_site_keeps_its_accumulated_gradients(tmp_path):
    def make():
        return compiled(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    model, central = make(), make()
    FlowerServer(Grid(tmp_path, "a", make), model, ["a"], "fedavg", rounds=4).run()
    central.fit(sites("a")["a"].x, sites("a")["a"].y, epochs=4, verbose=0)
    assert_weights(model.get_weights(), central.get_weights(), atol=1e-6)


def test_an_app_takes_gpu_memory_on_demand_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
    flower_client_app(print)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "false"


def test_a_sites_exception_stays_in_its_own_log(tmp_path, caplog):
    grid = Grid(tmp_path, "ab", compiled)
    cells = {"a": "1.5", "b": "born 1961"}

    def load(context):
        return compiled(), Client(
            np.full((8, 3), float(cells[context.node_config["name"]])), data(0)[1]
        )

    grid.app = flower_client_app(load)
    server = FlowerServer(grid, compiled(), ["a", "b"], "fedavg", rounds=1)
    with pytest.warns(UserWarning, match="client 'b': it failed: ValueError in `train`"):
        server.run()
    assert "1961" in caplog.text and "1961" not in repr(server.history)


def test_a_resumed_run_refuses_a_site_with_other_data(tmp_path):
    def start():
        return FlowerServer(
            grid, compiled(), ["a"], "fedavg", rounds=1, checkpoint=tmp_path / "run"
        )

    grid = Grid(tmp_path, "a", compiled)
    start().run()
    assert len(start().history) == 1
    grid.app = flower_client_app(lambda context: (compiled(), Client(*data(9))))
    with pytest.raises(ValueError, match=r"run on other data of \['a'\]"):
        start()


@pytest.mark.filterwarnings("ignore:Node", "ignore:Round")
def test_a_node_is_heard_under_its_new_name_and_a_silent_one_is_not_waited_for_again(tmp_path):
    model = compiled()
    grid = Grid(tmp_path, "abc", lambda: model)
    grid.nodes = {10: "a", 11: "b", 99: None}
    server = FlowerServer(grid, compiled(), ["a", "b"], "fedavg", rounds=4, timeout=100)
    server.run(until=1)
    grid.nodes[11] = "c"  # It restarts between two rounds, and its update is not b's.
    server.run(until=3)
    grid.nodes[11] = "b"
    server.run()
    assert ["".join(record["clients"]) for record in server.history] == ["ab", "a", "a", "ab"]
    assert grid.waited == 100 + 2 * 10


def test_the_servers_callbacks_set_the_sites_learning_rate(tmp_path):
    model, expected = compiled(), compiled()
    server = FlowerServer(Grid(tmp_path, "a", compiled), model, ["a"], "fedavg", rounds=2)
    for run in (server, Simulation(expected, sites("a"), "fedavg", rounds=2)):
        run.run(callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 4)])
    assert_weights(model.get_weights(), expected.get_weights())
    server = FlowerServer(Grid(tmp_path, "a", with_bn), with_bn(), ["a"], "fedbn", rounds=1)
    with pytest.raises(ValueError, match="`restore_best_weights` must be False"):
        server.run(callbacks=[keras.callbacks.EarlyStopping(restore_best_weights=True)])

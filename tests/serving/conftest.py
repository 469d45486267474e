import contextlib
import functools

import keras
import pytest

from tests.serving.cases import context_model, save_onnx
from tests.serving.servers import in_process


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """A ContextModel of the subjects "ann" and 3."""
    keras.utils.set_random_seed(0)
    context_model(["ann", 3]).save(path := tmp_path_factory.mktemp("served") / "model.keras")
    return path


@pytest.fixture
def state(tmp_path):
    pytest.importorskip("filelock")
    return tmp_path / "state"


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs `keras-sbn serve` in this process, without a port, in place of the last one started."""
    monkeypatch.delenv("KERAS_SBN_TOKEN", raising=False)

    def start(model, *flags):
        running.close()
        if isinstance(path := model, keras.Model):
            model.save(path := tmp_path / "model.keras")
        return running.enter_context(in_process(path, *flags))

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture
def refusal(start, capsys):
    """The message with which the server declines to start."""

    def refusal(*arguments):
        with pytest.raises(SystemExit):
            start(*arguments)
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


@pytest.fixture
def write_onnx(tmp_path):
    return functools.partial(save_onnx, tmp_path / "model.onnx")


@pytest.fixture
def named_onnx(write_onnx):
    """Adds ten times the id to x. Its ids are subject 2, subject 0, pooled, "Zoë" and a spare."""
    graph = """add (float[N, 2] x, int32[N] who) => (float[N, 2] y) {
        table = Constant <value = float[5, 1] {0, 10, 20, 30, nan}> ()
        shift = Gather(table, who)
        y = Add(x, shift)
    }"""
    names, rows = [2, 0, None, "Zoë", None], [5, 6, 18, 7, 0]
    contexts = {"format": 1, "input": "who", "names": names, "rows": rows, "pooled": 2}
    return write_onnx(graph, contexts=contexts | {"stale": ["Zoë"]})

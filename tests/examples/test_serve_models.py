"""The kinds of model that serve.py takes, and its flags. In process, which spares imports."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import KMeansAssignment, SupervisedBatchNormalization, fold

pytest.importorskip("httpx")
pytest.importorskip("uvicorn")
TestClient = pytest.importorskip("fastapi.testclient").TestClient

X = np.random.default_rng(0).normal(size=(6, 2)).astype("float32")


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("serve")


@pytest.fixture
def start(serve, monkeypatch, tmp_path):
    def start(model, *flags):
        path, apps = model, []
        if isinstance(model, keras.Model):
            model.save(path := tmp_path / "model.keras")
        monkeypatch.setattr(serve.uvicorn, "run", lambda app, **options: apps.append(app))
        serve.main([str(path), "--batch-size", "1", *flags])
        return TestClient(apps[0])

    return start


@pytest.fixture
def onnx_file(tmp_path):
    """Adds the id to x in batches of exactly 4. Like an export, it gives NaN for a third id."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        add (float[4, 2] x, int64[4, 1] site) => (float[4, 2] y) {
            table = Constant <value = float[3] {0, 1, nan}> ()
            shift = Gather(table, site)
            y = Add(x, shift)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def post(client, inputs, **fields):
    inputs = keras.tree.map_structure(lambda x: np.asarray(x).tolist(), inputs)
    return client.post("/predict", json={"inputs": inputs, **fields}).json()


def trained(num_contexts):
    layer = SupervisedBatchNormalization(num_contexts)
    layer.build([(None, 2), (None,)])
    layer.set_weights([np.random.uniform(1, 2, w.shape) for w in layer.weights])
    return layer


def test_k_means_and_folded_models_take_no_context(start):
    x, assignment = keras.Input((2,)), KMeansAssignment(2)
    model = keras.Model(x, trained(2)([x, assignment(x)]))
    assignment.centroids.assign(X[:2])
    assignment.shares.assign([0.5, 0.5])
    for served in (model, fold(model, 1)):
        client = start(served)
        expected = served.predict(X, verbose=0)
        np.testing.assert_allclose(post(client, X)["outputs"], expected, atol=1e-5)
        assert "takes no `context`" in post(client, X, context=0)["detail"]


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_several_inputs_and_outputs_go_by_name(start):
    inputs = {
        "x": keras.Input((2,)),
        "n": keras.Input((2,), dtype="uint8"),
        "site": keras.Input((1,)),
    }
    doubled = layers.Rescaling(2, dtype="mixed_bfloat16")(inputs["n"])
    model = keras.Model(inputs, {"y": trained(2)([inputs["x"], inputs["site"]]), "twice": doubled})
    client = start(model, "--context-input", "site")
    given = {"x": X[:2], "n": np.array([[1, 2], [3, 128]])}
    expected = model.predict({**given, "site": np.ones((2, 1))}, verbose=0)
    outputs = post(client, given, context=1)["outputs"]
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-5)
    assert outputs["twice"] == [[2, 4], [6, 256]]
    for inputs, context, cause in [
        (given, 2, "from 0 to 1"),
        (given, "north", "given no names"),
        (X, 0, "must have the keys ['n', 'x']"),
        ({**given, "x": X}, 0, "same number of rows"),
        (
            {**given, "n": [[1, 2], [3, 256]]},
            0,
            "`inputs.n` must hold whole numbers that fit uint8",
        ),
        ({**given, "n": [[1, 2], [3, 0.5]]}, 0, "Received: 0.5 at [1, 1]"),
    ]:
        assert cause in post(client, inputs, context=context)["detail"]


def test_a_free_size_that_the_model_cannot_take_is_refused(start):
    client = start(keras.Sequential([keras.Input((None,)), layers.Reshape((-1, 2))]))
    assert post(client, [[1, 2]]) == {"outputs": [[[1, 2]]]}
    assert "(1, 3)" in post(client, [[1, 2, 3]])["detail"]
    assert post(client, [[1, 2, 3, 4]]) == {"outputs": [[[1, 2], [3, 4]]]}


def test_requests_meet_only_the_batch_sizes_compiled_at_the_start(start, monkeypatch):
    model, sizes = keras.Sequential([keras.Input((1,)), layers.Identity()]), []
    monkeypatch.setattr(keras.saving, "load_model", lambda *args, **kwargs: model)
    model.predict_on_batch = lambda x: sizes.append(len(x)) or x
    client = start(model, "--batch-size", "12")
    assert sizes == [1, 2, 4, 8, 12]
    for rows in range(1, 30):
        x = np.arange(rows)[:, None]
        assert post(client, x)["outputs"] == x.tolist()
    assert set(sizes) == {1, 2, 4, 8, 12}


def test_a_refusal_does_not_wait_for_a_busy_model(serve):
    busy, done = threading.Event(), threading.Event()

    def run(inputs):
        busy.set()
        assert done.wait(600)
        return inputs

    spec = importlib.import_module("serve_models").Spec((2,), np.dtype("float32"))
    app = serve.create_app(serve.Model({"x": spec}, run, [1]), None, 1000, 10)
    with TestClient(app) as client, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post, client, [[1, 2]])
        assert busy.wait(600)
        refused = post(client, [[1]])
        done.set()
        assert "must have shape" in refused["detail"]
        assert slow.result() == {"outputs": [[1, 2]]}


def test_an_onnx_file_with_a_fixed_batch_size_takes_any_number_of_rows(start, onnx_file):
    client, ids = start(onnx_file, "--num-contexts", "2"), [0, 1, 1, 0, 0, 1]
    np.testing.assert_allclose(post(client, X, context=ids)["outputs"], X + np.c_[ids], rtol=1e-6)
    assert "from 0 to 1" in post(client, X, context=2)["detail"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "one of ['site', 'none']"),
        ("--context-input x", "Received: x"),
        ("--context-input site", "does not say how many contexts"),
        ("--num-contexts 3", "the model has fewer"),
        ("--contexts a b --num-contexts 3", "must agree"),
        ("--contexts a a", "must differ"),
        ("--contexts a b --context-input none", "No input takes ids"),
        ("--max-bytes 0", "--max-bytes must be at least 1"),
        ("--port 70000", "--port must be"),
    ],
)
def test_bad_flags_end_with_a_message(start, onnx_file, capsys, flags, message):
    with pytest.raises(SystemExit):
        start(onnx_file, *flags.split())
    assert message in capsys.readouterr().err


def test_bad_files_end_with_a_message(start, capsys, tmp_path):
    (tmp_path / "broken.keras").write_text("not a model")
    x, context = keras.Input((2,)), keras.Input((), name="context")
    for model, message in [
        (tmp_path / "missing.keras", "must be an existing .keras or .onnx file"),
        (tmp_path / "broken.keras", "Cannot load"),
        (keras.Model([x, context], trained(3)([x, context])), "'--contexts': 2, 'the model': 3"),
    ]:
        with pytest.raises(SystemExit):
            start(model, "--contexts", "a", "b")
        assert message in capsys.readouterr().err

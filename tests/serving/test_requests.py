"""Predictions, and the refusal of each kind of bad request."""

import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_sbn import SupervisedBatchNormalization
from tests.serving.cases import EXPORTERS
from tests.serving.servers import in_process

NAMES = ["north", "south", "west"]
LIMITS = ["--max-bytes", "20000", "--max-rows", "50", "--batch-size", "2"]
ROW = [[1, 2], [3, 4]]


@pytest.fixture(scope="module")
def model():
    x, context = keras.Input((2, 2), name="x"), keras.Input((), dtype="int32", name="context")
    layer = SupervisedBatchNormalization(3)
    model = keras.Model([x, context], layer([x, context]))
    rng = np.random.default_rng(0)
    layer.set_weights([rng.uniform(1, 2, w.shape) for w in layer.weights])
    layer.gamma.assign([5, 5])
    return model


@pytest.fixture(scope="module")
def cases(model):
    """Requests of many sizes with the context in every form, and what `predict` says to each."""
    rng = np.random.default_rng(0)
    requests, ids = [], []
    for i in range(48):
        rows, k = int(rng.integers(1, 12)), i // 8 % 3
        each = rng.integers(-1, 3, rows).tolist()
        field, meant = [
            ({"context": k}, k),
            ({"context": float(k)}, k),
            ({"context": NAMES[k]}, k),
            ({"context": each}, each),
            ({"context": [[*NAMES, None][j] for j in each]}, each),
            ({"context": -1}, -1),
            ({"context": None}, -1),
            ({}, -1),
        ][i % 8]
        requests.append({"inputs": rng.normal(1.5, 1, (rows, 2, 2)).tolist(), **field})
        ids.append(np.broadcast_to(meant, rows))
    x = np.concatenate([request["inputs"] for request in requests])
    y = model.predict([x, np.concatenate(ids)], batch_size=len(x), verbose=0)
    return list(zip(requests, np.split(y, np.cumsum([len(i) for i in ids])[:-1]), strict=True))


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("serve") / "model.keras"
    model.save(path)
    with in_process(path, "--contexts", *NAMES, *LIMITS) as client:
        yield client


def check(client, request, expected):
    response = client.post("/predict", json=request)
    assert response.status_code == 200, response.text
    np.testing.assert_allclose(response.json()["outputs"], expected, atol=1e-4)


def check_concurrently(client, cases):
    def send(case):
        check(client, *case)
        refused = client.post("/predict", json={**case[0], "context": 3})
        assert refused.status_code == 422
        assert "from 0 to 2" in refused.json()["detail"]

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(send, cases))


def test_concurrent_requests_get_the_answers_of_predict(client, cases):
    check_concurrently(client, cases)


@pytest.mark.skipif(
    keras.config.backend() not in EXPORTERS, reason="jax2onnx is slow, and the server is the same"
)
def test_an_exported_file_gives_the_same_answers(model, cases, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip(EXPORTERS[keras.config.backend()])
    model(model.inputs)  # Keras exports only a model that has been called.
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    with in_process(tmp_path / "model.onnx", "--contexts", *NAMES, *LIMITS) as client:
        check_concurrently(client, cases)


def test_the_server_describes_itself(client):
    assert client.get("/").json() == {
        "inputs": {"x": {"shape": [None, 2, 2], "dtype": "float32"}},
        "num_contexts": 3,
        "context_names": NAMES,
        "max_bytes": 20000,
        "max_rows": 50,
        "max_head_bytes": 262_144,
        "max_contexts": None,
    }


def with_context(context):
    return json.dumps({"inputs": [ROW, ROW], "context": context})


def with_value(text):
    return f'{{"inputs": [{ROW}, [[1, 2], [{text}, 4]]]}}'


FAULTS = [
    (with_context(3), 422, "from 0 to 2, or -1 for unknown. Received: 3"),
    (with_context(-2), 422, "Received: -2"),
    (with_context(2**32), 422, "Received: 4294967296"),
    (with_context(0.5), 422, "whole number"),
    (with_context(True), 422, "Received: true"),
    (with_context(float("nan")), 422, "Received: NaN"),
    (with_context("east"), 422, "names ['north', 'south', 'west']"),
    (with_context("1"), 422, 'Received: "1"'),
    (with_context("\ud800"), 422, "names"),
    (with_context("x" * 9000), 422, "xxx..."),
    (with_context([0, 7]), 422, "Received: 7 in row 1"),
    (with_context([[0], [1]]), 422, "Received: a list in row 0"),
    (with_context([0]), 422, "one entry per row, 2. Received: 1"),
    (with_context({"\ud800": 1}), 422, "Received: keys"),
    (with_value("NaN"), 422, "finite numbers that fit float32. Received: NaN at [1, 1, 0]"),
    (with_value("-Infinity"), 422, "Received: -Infinity"),
    (with_value("1e39"), 422, "fit float32. Received: 1e+39"),
    (with_value("9" * 400), 422, "fit float32"),
    (with_value("3e38"), 422, "output for row 1 is not finite"),
    (with_value('"3"'), 422, 'must hold numbers. Received: "3" at [1, 1, 0]'),
    (with_value("null"), 422, "Received: null"),
    (with_value("true"), 422, "Received: true"),
    (with_value("3, 3"), 422, "ragged"),
    (with_value("[3]"), 422, "ragged"),
    (json.dumps({"inputs": ROW}), 422, "shape (rows, 2, 2). Received: shape (2, 2)"),
    ('{"inputs": [[[1], [2]]]}', 422, "Received: shape (1, 2, 1)"),
    ('{"inputs": 5}', 422, "Received: 5"),
    ('{"inputs": []}', 422, "not be empty"),
    ('{"inputs": [[]]}', 422, "not be empty"),
    ('{"inputs": {"y": []}}', 422, "keys ['x']. Received: keys ['y']"),
    ('{"inputs": [], "contxt": 1}', 422, 'Received: "contxt"'),
    ("{}", 422, "must hold `inputs`"),
    ("[]", 422, "must be an object"),
    ('{"inputs": [', 400, "not valid JSON"),
    ("", 400, "not valid JSON"),
    (b"\x89PNG", 400, "not valid JSON"),
    ("[" * 19000, 400, "not valid JSON"),
    (json.dumps({"inputs": [ROW] * 51}), 413, "at most 50 rows"),
    (" " * 20001, 413, "at most 20000 bytes"),
]


@pytest.mark.one_backend
@pytest.mark.parametrize(("body", "status", "cause"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_and_the_server_goes_on(client, cases, body, status, cause):
    response = client.post("/predict", content=body)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    check(client, *cases[0])


def test_a_request_at_both_limits_is_answered(client):
    body = json.dumps({"inputs": [ROW] * 50}).ljust(20000).encode()
    for content in (body, iter([body[:99], body[99:]])):
        assert len(client.post("/predict", content=content).json()["outputs"]) == 50

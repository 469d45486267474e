"""The OpenAPI document is valid, and the server does what it says."""

import keras
import pytest

from tests.serving.cases import X, plain_model, trained

validate_document = pytest.importorskip("openapi_spec_validator").validate
Validator = pytest.importorskip("jsonschema").Draft202012Validator

pytestmark = pytest.mark.one_backend

ROWS = X.tolist()


def exchange(client, method, route, body=None, name="carl"):
    """Sends a request, holds both sides to the schema, and returns the status."""
    operation = client.get("/openapi.json").json()["paths"][route][method]
    response = client.request(method, route.format(name=name), json=body)
    described = operation["responses"][str(response.status_code)]
    Validator(described["content"]["application/json"]["schema"]).validate(response.json())
    if body is not None and response.status_code != 401:
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        assert Validator(schema).is_valid(body) == response.is_success, body
    return response.status_code


def test_predictions(start):
    client = start(plain_model(), "--contexts", "a", "b", "c", "--max-rows", 6)
    validate_document(client.get("/openapi.json").json())
    assert exchange(client, "get", "/") == exchange(client, "get", "/contexts") == 200
    inputs = [ROWS, {"x": ROWS}, {"y": ROWS}, ROWS * 2, [], [[1]], [[1, "2"]], [[1, 1e39]], [1, 2]]
    contexts = [None, -1, 2, "b", [0, "c", None] * 2, 3, "d", 0.5, True, [[0]] * 6]
    bodies = [{"inputs": x} for x in inputs] + [{"inputs": ROWS, "context": c} for c in contexts]
    bodies += [{}, {"inputs": ROWS, "other": 1}]
    assert {exchange(client, "post", "/predict", body) for body in bodies} == {200, 413, 422}


def test_several_inputs_and_outputs(start):
    x, soft = keras.Input((2,), name="x"), keras.Input((2,), name="soft")
    client = start(keras.Model([x, soft], [trained(2)([x, soft]), x + 1]))
    validate_document(client.get("/openapi.json").json())
    for memberships, status in [([0.5, 0.5], 200), ([2, -1], 422)]:
        body = {"inputs": {"x": [[1, 2]], "soft": [memberships]}}
        assert exchange(client, "post", "/predict", body) == status


def test_changes(start, model_file, state, monkeypatch):
    monkeypatch.setenv("KERAS_SBN_TOKEN", "s3cret")
    client, route = start(model_file, "--state", state), "/contexts/{name}"
    document = client.get("/openapi.json").json()
    validate_document(document)
    assert document["paths"].keys() == {"/", "/predict", "/contexts", route}
    assert document["paths"][route]["delete"]["security"] == [{"token": []}]
    assert exchange(client, "put", route, {"inputs": ROWS}) == 401
    client.headers["authorization"] = "Bearer s3cret"
    for method, fields, status in [
        ("put", {}, 200),
        ("put", {"labels": [0, 1] * 3}, 200),
        ("put", {"labels": [[0, 1]] * 6}, 200),
        ("put", {"labels": "a"}, 422),
        ("patch", {}, 200),
        ("patch", {"labels": [0, -1, 1] * 2}, 200),
    ]:
        assert exchange(client, method, route, {"inputs": ROWS, **fields}) == status
    assert exchange(client, "post", "/predict", {"inputs": ROWS, "context": 3}) == 200
    assert exchange(client, "get", "/") == exchange(client, "get", "/contexts") == 200
    assert [exchange(client, "get", route, name=x) for x in (3, -1, "dora")] == [200, 200, 404]
    assert [exchange(client, "delete", route, name=3) for _ in range(2)] == [200, 404]

"""Adding, updating and removing contexts, against the same calls on the model itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_sbn import ContextModel
from tests.serving.cases import (
    X,
    check,
    context_model,
    from_npy,
    npy,
    post,
    predictions,
    rows,
    send,
)


def test_changes_are_those_of_the_model_and_outlast_a_restart(start, model_file, state):
    model, before = keras.saving.load_model(model_file), model_file.read_bytes()
    client, labels = start(model_file, "--state", state), [0, 0, -1, 0, 0, -1, 1, 0]
    assert send(client, "PUT", "carl", rows(1)).json() == model.adapt(rows(1), "carl").to_dict()
    report = model.adapt(rows(2), 3, y=np.array(labels)).to_dict()
    assert send(client, "PUT", 3, rows(2), labels=labels).json() == report
    assert (
        client.put("/contexts/3", content=npy(rows(2)), params={"labels": labels}).json() == report
    )
    for name, seed in [("carl", 3), ("dora", 4), ("dora", 5)]:
        report = model.update(rows(seed), name).to_dict()
        assert send(client, "PATCH", name, rows(seed)).json() == report
    report = model.update(rows(6), "dora", y=np.array(labels)).to_dict()
    assert send(client, "PATCH", "dora", rows(6), labels=labels).json() == report
    assert send(client, "DELETE", "ann").json() == {"removed": "ann"}
    model.remove("ann")
    check(client, model)
    assert post(client, X, context="carl") != post(client, X)
    assert "one of the names" in post(client, X, context="ann")["detail"]
    assert send(client, "DELETE", "ann").status_code == 404

    check(start(model_file, "--state", state), model)
    assert model_file.read_bytes() == before


@pytest.mark.one_backend
def test_a_profile_is_the_models_in_either_format(start, model_file, state):
    model, client = keras.saving.load_model(model_file), start(model_file, "--state", state)
    model.adapt(rows(1), "a/b")
    send(client, "PUT", "a/b", rows(1))
    for text, name, count in [("a%2Fb", "a/b", 8), ("-1", None, 0)]:
        answer = client.get(f"/contexts/{text}").json()
        assert_allclose(answer.pop("profile"), model.profile(name), atol=1e-6)
        assert answer == {"name": name, "rows": count, "stale": False, "version": model.version}
        response = client.get(f"/contexts/{text}", headers={"accept": "application/x-npy"})
        assert from_npy(response).dtype == "float32"
        assert_allclose(from_npy(response), model.profile(name), atol=1e-6)
        facts = [response.headers[f"sbn-{key}"] for key in ("rows", "stale", "version")]
        assert facts == [str(count), "false", model.version]
    assert client.head("/contexts/ann").status_code == 200
    assert client.get("/contexts/dora").status_code == 404
    assert start(model_file, "--fallback").get("/contexts/3").json()["name"] == 3


def test_predictions_follow_when_the_tables_double(start, model_file, state):
    model, client = keras.saving.load_model(model_file), start(model_file, "--state", state)

    def size():
        return sum(np.prod(weight.shape) for weight in model.weights)

    first = size()
    while size() == first:
        seed = len(model.contexts)
        model.adapt(rows(seed), f"user {seed}")
        assert send(client, "PUT", f"user {seed}", rows(seed)).status_code == 200
    check(client, model)


def test_a_prediction_sees_a_context_wholly_before_or_after_a_change(start, model_file, state):
    client, x = start(model_file, "--state", state), np.tile(X, (4, 1))
    versions = []
    for seed in (1, 2):
        send(client, "PUT", "carl", rows(seed))
        versions.append(post(client, x, context="carl"))
    assert not np.allclose(*(version["outputs"] for version in versions), atol=0.01)
    bystander = post(client, X, context="ann")

    def change():
        for seed in (1, 2) * 3:
            # The name's id goes to another context, and then the name comes back under a new one.
            steps = [("DELETE", "carl"), ("PUT", "dora", rows(9)), ("PUT", "carl", rows(seed))]
            for step in [*steps, ("DELETE", "dora"), ("PUT", "carl", rows(3 - seed))]:
                assert send(client, *step).status_code == 200

    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change)
        while not changing.done():
            answer = post(client, x, context="carl")
            assert answer in versions or "one of the names" in answer["detail"]
            assert post(client, X, context="ann") == bystander
        changing.result()


@pytest.mark.one_backend
def test_predictions_do_not_wait_for_a_change(start, model_file, state, monkeypatch):
    busy, done, adapt = threading.Event(), threading.Event(), ContextModel.adapt

    def slow_adapt(*arguments, **options):
        report = adapt(*arguments, **options)
        busy.set()
        assert done.wait(60)
        return report

    monkeypatch.setattr(ContextModel, "adapt", slow_adapt)
    client = start(model_file, "--state", state)
    before = predictions(client)
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(send, client, "PUT", "ann", rows(1))
        assert busy.wait(60)
        meanwhile = predictions(client)
        done.set()
        assert change.result().status_code == 200
    assert meanwhile == before != predictions(client)


@pytest.mark.one_backend
@pytest.mark.parametrize("form", [list, dict])
def test_a_model_with_several_inputs(start, state, form):
    def pack(b, a):
        return [b, a] if form is list else {"b": b, "a": a}

    model = context_model(["ann"], pack(keras.Input((2,), name="b"), keras.Input((2,), name="a")))
    client, given = start(model, "--state", state), {"a": rows(1), "b": rows(2)}
    assert send(client, "PUT", "carl", given).status_code == 200
    model.adapt(pack(**given), "carl")
    expected = model.predict(pack(**given), context="carl", verbose=0)
    assert_allclose(post(client, given, context="carl")["outputs"], expected, atol=1e-5)


@keras.saving.register_keras_serializable(package="tests.serving")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = keras.layers.BatchNormalization()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x)


@pytest.mark.one_backend
def test_a_subclassed_network(start, state):
    (network := Subclassed())(X)
    model = ContextModel(network, ["ann"])
    model.set_reference(X, context="ann")
    client = start(model, "--state", state)
    assert send(client, "PUT", "carl", rows(1)).json() == model.adapt(rows(1), "carl").to_dict()
    check(client, model)
    expected = model.predict(X, context="carl", verbose=0)
    answer = post(start(model.network), {"input_0": X}, context=int(model.encode("carl")))
    assert_allclose(answer["outputs"], expected, atol=1e-5)


@pytest.mark.one_backend
def test_numbered_subjects_stay_numbers(start, state, tmp_path):
    client = start(context_model([1, 0]), "--state", state)
    for name in ("7", "007", "-2", "0"):
        assert send(client, "PUT", name, rows(1)).status_code == 200
    assert "send for unknown" in send(client, "PUT", -1, rows(1)).json()["detail"]
    assert post(client, X, context=-1) == post(client, X)
    assert send(client, "DELETE", 1).json() == {"removed": 1}
    assert "one of the names" in post(client, X, context=1)["detail"]
    for restart in (False, True):
        client = start(tmp_path / "model.keras", "--state", state) if restart else client
        assert set(client.get("/").json()["context_names"]) == {0, 7, "007", -2}
        assert post(client, X, context=7) == post(client, X, context="7")


@pytest.mark.one_backend
def test_a_refused_change_leaves_everything_as_it_was(start, model_file, state):
    client = start(model_file, "--state", state, "--max-contexts", 3)
    assert send(client, "PUT", "carl", rows(1)).status_code == 200
    before = predictions(client), {path: path.read_bytes() for path in state.iterdir()}
    for method, name, x, fields, status, cause in [
        ("PUT", "dora", X, {}, 409, "at most 3 contexts"),
        ("PATCH", "dora", X, {}, 409, "at most 3 contexts"),
        ("PUT", "x" * 201, X, {}, 422, "from 1 to 200 characters"),
        ("PUT", "", X, {}, 422, "from 1 to 200 characters"),
        ("PUT", "carl\n", X, {}, 422, 'control characters. Received: "carl\\n"'),
        ("PUT", "a\x1b[2J", X, {}, 422, "control characters"),
        ("PUT", "carl", X[0], {}, 422, "must have shape"),
        ("PUT", "carl", X, {"context": "ann"}, 422, "only `inputs` and `labels`"),
        ("PUT", "carl", X, {"labels": [0]}, 422, "one entry per row"),
        ("PUT", "carl", X, {"labels": ["a"] * 6}, 422, "`labels` must hold numbers"),
        ("PUT", "carl", X, {"labels": [7] * 6}, 422, "`labels` must"),
        ("PATCH", "carl", X, {"labels": [-2] * 6}, 422, "`labels` must"),
        ("PUT", "carl", X, {"labels": [0.5] * 6}, 422, "0.5"),
    ]:
        response = send(client, method, name, x, **fields)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), cause
    misspelt = client.put("/contexts/carl?label=1", json={"inputs": X[:1].tolist()})
    assert "only `labels`" in misspelt.json()["detail"]
    assert "takes no query" in client.delete("/contexts/carl?dry_run=1").json()["detail"]
    assert "UTF-8" in client.put("/contexts/%E9", content=npy(X)).json()["detail"]
    assert (predictions(client), {path: path.read_bytes() for path in state.iterdir()}) == before
    assert send(client, "PUT", "ann", rows(2)).status_code == 200


@pytest.mark.one_backend
def test_changes_need_the_token_and_predictions_do_not(start, model_file, state, monkeypatch):
    monkeypatch.setenv("KERAS_SBN_TOKEN", "s3cret\n")
    client = start(model_file, "--state", state)
    before = predictions(client)
    for header in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"s3cret", b"Bearer \xe9"):
        for method in ("GET", "HEAD", "PUT", "PATCH", "DELETE"):
            headers = {"authorization": header} if header else {}
            response = client.request(method, "/contexts/ann", content=npy(X), headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert predictions(client) == before
    assert client.delete("/contexts/ann", headers={"authorization": "Bearer s3cret"}).is_success


@pytest.mark.one_backend
def test_only_loopback_goes_without_a_token(start, refusal, model_file, state, monkeypatch):
    # `start` opens no port, whatever the host.
    for host in ("0.0.0.0", "::", "", "localhost.example"):
        assert "KERAS_SBN_TOKEN" in refusal(model_file, "--state", state, "--host", host)
    assert start(model_file, "--host", "0.0.0.0").get("/contexts/ann").status_code == 403
    for host in ("localhost", "::1"):
        start(model_file, "--state", state, "--host", host)
    monkeypatch.setenv("KERAS_SBN_TOKEN", " ")
    assert "KERAS_SBN_TOKEN" in refusal(model_file, "--state", state, "--host", "0.0.0.0")
    monkeypatch.setenv("KERAS_SBN_TOKEN", "s3cret")
    start(model_file, "--state", state, "--host", "0.0.0.0")


@pytest.mark.one_backend
def test_without_a_token_another_site_is_refused(start, model_file, state, monkeypatch):
    def statuses(client, **headers):
        asked = [("GET", "/"), ("GET", "/contexts"), ("POST", "/predict")]
        return {client.request(*x, content=npy(X), headers=headers).status_code for x in asked}

    client = start(model_file, "--state", state)
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"):
        assert statuses(client, host=host, origin="http://localhost:3000") == {200}
    for name in ("other.invalid", "localhost.invalid:8000", "127.0.0.1.invalid", "[::1"):
        assert statuses(client, host=name) == statuses(client, origin=f"http://{name}") == {403}
    assert statuses(client, origin="null") == {403}
    assert client.delete("/contexts/ann", headers={"host": "other.invalid"}).status_code == 403
    assert "ann" in predictions(client)

    # A server that is open to other machines cannot know its own names.
    client = start(model_file, "--host", "0.0.0.0")
    assert statuses(client, host="own.invalid", origin="https://own.invalid") == {200}
    assert statuses(client, host="own.invalid", origin="https://other.invalid") == {403}
    monkeypatch.setenv("KERAS_SBN_TOKEN", "s3cret")
    assert statuses(start(model_file), host="proxy.invalid", origin="https://app.invalid") == {200}

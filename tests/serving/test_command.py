"""The command as a process, outside the checkout. `nox -s interop` runs these from the wheel."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.serving.cases import X, from_npy, npy, post, predictions, rows, send
from tests.serving.servers import command, environment, serving

httpx = pytest.importorskip("httpx")

pytestmark = pytest.mark.one_backend

NAMES = [
    "../x",
    "/abs/../path",
    "=1+1",
    " a b ",
    "%2F%s{0}",
    "山田\u3000太郎",
    "a\u2028b",
    "Ann",
    "é" * 200,
]


def test_acknowledged_changes_survive_a_kill(model_file, state, tmp_path):
    arguments = [*command(), "serve", model_file, "--state", state, "--batch-size", "2"]
    arguments.append("--access-log")
    model, acknowledged = keras.saving.load_model(model_file), []
    with serving(arguments, tmp_path, KERAS_SBN_TOKEN="s3cret") as client:
        assert send(client, "DELETE", 3).status_code == 401
        client.headers["authorization"] = "Bearer s3cret"
        assert send(client, "DELETE", 3).json() == {"removed": 3}
        for seed, name in enumerate(NAMES):
            assert send(client, "PUT", name, rows(seed)).json()["context"] == name
        before = predictions(client)

        def add(seed):
            try:
                assert send(client, "PUT", f"user {seed}", rows(seed)).status_code == 200
            except httpx.TransportError:
                return
            acknowledged.append(seed)
            if len(acknowledged) >= 4:
                client.process.kill()  # Other changes are under way.

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(add, range(8)))
    log = (tmp_path / "server.log").read_text()
    assert "s3cret" not in log
    assert "Saved the context '=1+1'" in log
    assert "PUT /contexts/" in log
    assert all(line.isprintable() for line in log.split("\n"))
    assert {path.name for path in tmp_path.iterdir()} == {"server.log", "state"}
    assert all(path.is_file() and path.name.isascii() for path in state.iterdir())

    with serving(arguments, tmp_path) as client:
        after = predictions(client)
    assert set(before) == {"ann", *NAMES}
    assert {name: after[name] for name in before} == before
    assert {f"user {seed}" for seed in acknowledged} <= after.keys()
    for name in after.keys() - before.keys():
        model.adapt(rows(int(name.removeprefix("user "))), name)
        assert_allclose(after[name][0], model.predict(X, context=name, verbose=0), atol=1e-5)


def test_an_onnx_file_needs_no_backend(named_onnx, tmp_path):
    (tmp_path / "keras.py").write_text("raise SystemExit('Keras was imported')")
    program = command("KERAS_SBN_COMMAND_WITHOUT_BACKEND")
    env = environment(program, tmp_path)
    printed = subprocess.check_output([*program, "info", named_onnx], env=env, cwd=tmp_path)
    assert printed.decode().splitlines()[1:] == [
        "  x: shape (rows, 2), float32",
        "  who: shape (rows), int32, context ids",
        "Contexts (3), with the rows that each has seen:",
        *("  2: 5", "  0: 6", "  'Zoë': 7, stale"),
    ]
    with serving([*program, "serve", named_onnx], tmp_path, tmp_path) as client:
        assert post(client, [[1, 2]], context="Zoë") == {"outputs": [[31, 32]]}
        answer = client.post("/predict?context=0", content=npy(np.ones((1, 2))))
        assert from_npy(answer).tolist() == [[11, 11]]
        assert client.get("/openapi.json").json()["paths"].keys() == {"/", "/predict", "/contexts"}

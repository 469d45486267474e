"""The state folder: what it holds, and what happens when it is damaged, foreign or full."""

import errno
import os
import shutil

import numpy as np
import pytest

from keras_sbn import ContextModel
from tests.serving.cases import context_model, predictions, rows, send

pytest.importorskip("filelock")

from keras_sbn_serve import state as state_module
from keras_sbn_serve.state import StateFolder

pytestmark = pytest.mark.one_backend


def test_every_flipped_bit_and_every_cut_is_an_error_that_names_the_file(model_file, state):
    folder = StateFolder(state, model_file)
    folder.write("carl", {"mean": np.arange(3.0)})
    (path,) = state.glob("*.context")
    ((name, arrays, _),) = folder.read()
    assert (name, arrays["mean"].tolist()) == ("carl", [0, 1, 2])
    good = path.read_bytes()
    flips = [good[:i] + bytes([x ^ 1 << i % 8]) + good[i + 1 :] for i, x in enumerate(good)]
    for damaged in [*flips, *(good[:i] for i in range(0, len(good), 16))]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{path.name}: it is damaged"):
            folder.read()


def test_state_that_does_not_belong_stops_the_server(
    start, refusal, model_file, state, monkeypatch
):
    send(start(model_file, "--state", state), "PUT", "carl", rows(1))
    (path,) = state.glob("*.context")
    assert "lineage" in refusal(context_model(["ann", 3], gain=2), "--state", state)
    copy = shutil.copy(path, state / "copy.context")
    assert f"{copy}: it was renamed or copied" in refusal(model_file, "--state", state)
    copy.unlink()
    assert "must be a folder" in refusal(model_file, "--state", path)

    other = StateFolder(state, model_file)
    assert "Another server is using" in refusal(model_file, "--state", state)
    (state / "lock").unlink()
    assert "Another server is using" in refusal(model_file, "--state", state)
    with monkeypatch.context() as patch:
        patch.setattr(state_module, "FORMAT", 3)
        other.write("carl", {})
    other.close()
    assert f"{path}: its format is 3" in refusal(model_file, "--state", state)


def test_what_a_killed_write_left_behind_is_ignored(start, model_file, state):
    client = start(model_file, "--state", state)
    send(client, "PUT", "carl", rows(1))
    before, (path,) = predictions(client), state.glob("*.context")
    path.with_name(f".partial.{path.name}").write_bytes(path.read_bytes()[:50])
    client = start(model_file, "--state", state)
    assert predictions(client) == before
    send(client, "DELETE", "carl")
    assert not list(state.glob("*.context"))


def test_a_full_disk_refuses_the_change_and_loses_nothing(start, model_file, state, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    client = start(model_file, "--state", state)
    send(client, "PUT", "carl", rows(1))
    before, files = predictions(client), {path: path.read_bytes() for path in state.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for step in [("PUT", "dora", rows(2)), ("PATCH", "carl", rows(3)), ("DELETE", "ann")]:
            response = send(client, *step)
            assert response.status_code == 507
            assert "No space left" in response.json()["detail"]
    assert predictions(client) == before
    assert {path: path.read_bytes() for path in state.iterdir()} == files

    # The refused rows leave no trace in a later update either.
    shutil.copytree(state, untouched := state.with_name("untouched"))
    after = []
    for folder in (None, untouched):
        client = start(model_file, "--state", folder) if folder else client
        for name in ("carl", "dora", "ann"):
            assert send(client, "PATCH", name, rows(4)).status_code == 200
        after.append(predictions(client))
    assert after[0] == after[1]


def test_statistics_that_overflow_are_not_saved(start, model_file, state, monkeypatch):
    client, read = start(model_file, "--state", state), ContextModel.get_context
    with monkeypatch.context() as patch:
        patch.setattr(ContextModel, "get_context", lambda *a: read(*a) | {"0/moving_mean": np.inf})
        assert "overflow" in send(client, "PUT", "carl", rows(1)).json()["detail"]
    assert not list(state.glob("*.context"))
    assert send(client, "PATCH", "carl", rows(2, 5)).json()["rows"] == 5


def test_rows_are_never_stored(start, model_file, state):
    client, x, sizes = start(model_file, "--state", state), rows(1, 200), []
    for method, sent in [("PUT", x[:8]), ("PUT", x), ("PATCH", x)]:
        assert send(client, method, "carl", sent).status_code == 200
        (path,) = state.glob("*.context")
        stored = path.read_bytes()
        assert not any(row.tobytes() in stored for row in x)
        sizes.append(len(stored))
    assert len(set(sizes)) == 1

"""A state folder of each format opens whole. Never write `tests/saved/state_*` again."""

import json
import shutil
import subprocess
import sys

import keras
import pytest
from numpy.testing import assert_allclose

from tests.saved.write_state import ROWS
from tests.serving.cases import post, predictions, retrain, send
from tests.serving.servers import ROOT, environment

FORMAT_1 = ROOT / "tests/saved/state_1"


def check_whole(client, saved):
    """Each holds two new contexts, one of the model's measured afresh, and one removed."""
    listed = client.get("/contexts").json()["contexts"]
    expected = json.loads((saved / "expected.json").read_text())
    assert {x["name"]: x["rows"] for x in listed} == {name: rows for name, rows, _ in expected}
    assert {x["name"] for x in listed if not x["stale"]} == {2, 3, 7, "../Zoë"}
    for name, _, outputs in expected:
        assert_allclose(post(client, ROWS[:2], context=name)["outputs"], outputs, atol=2e-4)


def count_format_1(folder):
    return sum(path.read_bytes().startswith(b"PK") for path in folder.glob("[!.]*.context"))


@pytest.mark.parametrize("saved", sorted(FORMAT_1.parent.glob("state_*")), ids=lambda x: x.name)
def test_a_saved_folder_opens_whole(start, state, saved):
    client = start(saved / "model.keras", "--state", shutil.copytree(saved / "state", state))
    check_whole(client, saved)
    assert count_format_1(state) == 0
    assert send(client, "PATCH", 7, ROWS).status_code == 200
    assert send(client, "DELETE", "../Zoë").status_code == 200
    assert len(list(state.glob("*.context"))) == 3


@pytest.mark.one_backend
def test_a_folder_of_format_1_follows_retraining_once_it_is_upgraded(start, refusal, state):
    shutil.copytree(FORMAT_1 / "state", state)
    model = retrain(keras.saving.load_model(FORMAT_1 / "model.keras"), 1, 3)
    assert "Serve that file once" in refusal(model, "--state", state)
    assert count_format_1(state) == 4

    start(FORMAT_1 / "model.keras", "--state", state)
    listed = start(model, "--state", state).get("/contexts").json()["contexts"]
    assert {x["name"]: x["stale"] for x in listed} == {2: True, 3: False, 7: True, "../Zoë": True}


# Starts a server on a copy of the folder for each step, and kills it just before that call.
KILLER = """
import keras, os, shutil, signal, sys, uvicorn
from keras_sbn import ContextModel
from keras_sbn_serve import main

folder, *steps = sys.argv[1:]
keras.saving.load_model(steps[0].split(":", 2)[2])  # Whatever that imports, the forks share.
uvicorn.run = lambda *arguments, **options: os._exit(0)
for number, step in enumerate(steps):
    name, nth, model = step.split(":", 2)
    copy = shutil.copytree(folder, f"{folder}{number}")
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, step
        continue
    owner, calls = next(x for x in (os, ContextModel, uvicorn) if hasattr(x, name)), []
    function = getattr(owner, name)

    def dying(*arguments, **options):
        calls.append(None)
        if len(calls) == int(nth):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    setattr(owner, name, dying)
    main(["serve", model, "--state", copy, "--batch-size", "1"])
"""


def kill(folder, *steps):
    command = [sys.executable, "-c", KILLER, folder, *steps]
    subprocess.run(command, env=environment(command), check=True)
    return [folder.with_name(f"{folder.name}{number}") for number in range(len(steps))]


@pytest.mark.one_backend
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported a backend")
def test_a_kill_during_the_upgrade_or_a_carry_over_loses_nothing(start, state, tmp_path):
    old, new = FORMAT_1 / "model.keras", tmp_path / "new.keras"
    steps = ["fsync:1", "replace:2", "fsync:6"]  # Before a sync, a rename, and the folder's sync.
    folders = kill(shutil.copytree(FORMAT_1 / "state", state), *(f"{x}:{old}" for x in steps))
    assert [count_format_1(folder) for folder in folders] == [4, 3, 1]
    for folder in folders:
        check_whole(start(old, "--state", folder), FORMAT_1)
        assert count_format_1(folder) == len(list(folder.glob(".partial*"))) == 0
    check_whole(start(old, "--state", upgraded := folders[-1]), FORMAT_1)

    retrain(keras.saving.load_model(old), 1, 3).save(new)
    copy = shutil.copytree(upgraded, tmp_path / "copy")
    expected = predictions(start(new, "--state", upgraded), ROWS)
    for folder in kill(copy, f"set_contexts:1:{new}", f"run:1:{new}"):
        assert predictions(start(new, "--state", folder), ROWS) == expected

"""A state folder under a model that has been trained further."""

import keras
import numpy as np
import pytest

from tests.serving.cases import X, check, post, predictions, retrain, rows, send


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.context")}


def test_contexts_are_carried_over_as_in_the_model(start, model_file, state):
    model, client = keras.saving.load_model(model_file), start(model_file, "--state", state)
    labels = [0, 1] * 4
    for seed, name in enumerate(["carl", "dora"], 1):
        model.adapt(rows(seed), name, y=np.array(labels))
        send(client, "PUT", name, rows(seed), labels=labels)
    before, saved = predictions(client), files(state)

    client = start(retrain(model, "ann", 3), "--state", state)
    assert sorted(model.stale_contexts) == ["carl", "dora"]
    check(client, model)
    assert predictions(client)["carl"] != before["carl"]
    assert client.get("/contexts/carl").json()["stale"] is True
    assert files(state) == saved  # So no kill during a carry-over can lose anything.
    assert predictions(start(model_file, "--state", state)) == before

    client = start(model, "--state", state)
    assert send(client, "PUT", "carl", rows(3)).json() == model.adapt(rows(3), "carl").to_dict()
    assert model.stale_contexts == ["dora"]
    check(start(model, "--state", state), model)


@pytest.mark.one_backend
def test_a_restarted_stream_goes_on_from_what_was_saved(start, model_file, state):
    model, client = keras.saving.load_model(model_file), start(model_file, "--state", state)
    for name in ("carl", 3):
        model.adapt(rows(1), name)
        send(client, "PUT", name, rows(1))
    send(client, "DELETE", "ann")
    model.remove("ann")
    client = start(model_file, "--state", state, "--max-contexts", 3)
    for name in ("carl", 3, "ann"):
        assert send(client, "PATCH", name, rows(2)).json() == model.update(rows(2), name).to_dict()
    check(client, model)
    assert (
        send(start(model_file, "--state", state, "--max-contexts", 3), "PUT", 4, X).status_code
        == 409
    )


@pytest.mark.one_backend
def test_the_folder_overrules_the_new_files_own_contexts(start, model_file, state):
    model, client = keras.saving.load_model(model_file), start(model_file, "--state", state)
    send(client, "PUT", 7, rows(1, 12))  # Beside "ann", the server names it "7".
    for name in ("ann", 3):
        send(client, "DELETE", name)
    model.remove(3)
    model.adapt(rows(2), 7)
    client = start(retrain(model, "ann", 7), "--state", state)
    assert client.get("/contexts").json() == {"contexts": [{"name": 7, "rows": 12, "stale": True}]}
    assert send(client, "DELETE", 7).json() == {"removed": 7}
    assert "one of the names []" in post(start(model, "--state", state), X, context=7)["detail"]

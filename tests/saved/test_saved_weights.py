"""Released weights files, states and checkpoints load into what the same code builds today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_sbn import federated
from tests.saved import write_checkpoints, write_single_weights
from tests.saved.write_weights import NAMED, PLAIN, SIGNALS, compiled

WEIGHTS, CHECKPOINTS = (Path(__file__).with_name(x) for x in ("weights_1", "checkpoints_1"))


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", PLAIN)
def test_weights_of_a_plain_model(name):
    build, inputs = PLAIN[name]
    model = compiled(build())
    model.optimizer.build(model.trainable_variables)
    model.load_weights(WEIGHTS / f"{name}.weights.h5")
    assert model.optimizer.iterations.numpy() == 9
    assert_allclose(model.predict_on_batch(inputs)[46:50], expected(WEIGHTS, name), atol=2e-4)


@pytest.mark.parametrize("name", NAMED)
def test_weights_and_a_state_of_a_context_model(name):
    model, wanted = compiled(NAMED[name]()), expected(WEIGHTS, name)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(WEIGHTS / f"{name}.weights.h5")
    assert model.optimizer.iterations.numpy() == 9
    model.set_context("later", {key: np.array(value) for key, value in wanted["state"].items()})
    assert model.rows_seen == {"a": 48, "b": 48, "new": 96, "later": 96}
    found = model.predict(SIGNALS[:4], context=["a", None, "new", "later"], verbose=0)
    assert_allclose(found, wanted["predictions"], atol=2e-4)


@pytest.mark.parametrize("strategy", write_checkpoints.STRATEGIES)
def test_a_checkpoint_of_each_strategy(strategy, tmp_path):
    path = shutil.copy(CHECKPOINTS / f"{strategy}.checkpoint", tmp_path)
    run = write_checkpoints.simulation(strategy, path)
    assert len(run.history) == 1
    assert_allclose(write_checkpoints.predictions(run), expected(CHECKPOINTS, strategy), atol=2e-4)


def test_filters_of_one_weight_still_give_their_bias():
    path = Path(__file__).with_name("single_weights_1.json")
    models = write_single_weights.build(), write_single_weights.build()
    models[0].optimizer = None
    models[0].load_weights(path.with_suffix(".weights.h5"))
    federated.load_weights(models[1], path.with_suffix(".checkpoint"))
    for model in models:
        found = model.predict_on_batch(write_single_weights.X)
        assert_allclose(found, json.loads(path.read_text()), atol=2e-4)

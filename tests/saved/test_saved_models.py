"""Saved models open whole: those of earlier releases, and those of another backend."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.running import BACKEND
from tests.saved.write import INPUTS

HERE = Path(__file__).parent


def assert_opens_whole(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    model = keras.saving.load_model(path.with_suffix(".keras"))
    for found, wanted in zip(model.get_weights(), expected["weights"], strict=True):
        assert_allclose(found, wanted, atol=1e-6)
    assert_allclose(model.predict(INPUTS, verbose=0), expected["predictions"], atol=2e-4)
    assert np.isfinite(model.test_on_batch(INPUTS, np.zeros((6, 12), "float32")))
    return expected["backend"]


def test_format_1():
    assert_opens_whole(HERE / "format_1")


@pytest.mark.several_backends
def test_a_file_from_another_backend_and_process(tmp_path):
    others = [
        name for name in ("torch", "tensorflow", "jax") if name != BACKEND and find_spec(name)
    ]
    if not others:
        pytest.skip("needs a second backend")
    command = [sys.executable, "-m", "tests.saved.write", tmp_path / "model"]
    environment = {**os.environ, "KERAS_BACKEND": others[0]}
    subprocess.run(command, cwd=HERE.parents[1], env=environment, check=True)
    assert assert_opens_whole(tmp_path / "model") == others[0]

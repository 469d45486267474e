"""Saves the layers that a ContextModel adds: `python -m tests.saved.write_head FOLDER`."""

import sys
from pathlib import Path

import keras
import numpy as np

from tests.adaptation.cases import LOSS, WHO, X, Y
from tests.adaptation.heads import add_user
from tests.saved.write import record
from tests.saved.write_context_model_2 import build

ROWS = [X[:6], np.array([0, 4, 5, 5, 3, 5], "int32")]


def write(path):
    keras.utils.set_random_seed(0)
    model = build()
    model.fit(X, Y, 128, 1, 0, context=WHO)
    add_user(model, "new")
    model.network.compile("sgd", LOSS, jit_compile=False)
    model.network.optimizer.build(model.network.trainable_variables)
    record(model.network, ROWS, path)


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "format_1_head")

"""Saves a ContextModel of format 2: `python -m tests.saved.write_context_model_2 FOLDER`.

It has a head in a nested model, an input norm, a context with labels, and a stale one. Beside it
goes a state from before its last training.
"""

import json
import sys
from pathlib import Path

import keras
from keras import layers

from tests.adaptation.cases import NEW_X, NEW_Y, WHO, X, Y, compiled, predict
from tests.saved.write import record

LATER, LATER_LABELS = NEW_X[48:], NEW_Y[48:]
ASKED = ["ann", "stale", "stale", 7, None, 7]


def build():
    stack = [layers.Dense(5, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    top = keras.Sequential([layers.Dropout(0.1), layers.Dense(3)])
    return compiled(keras.Sequential([keras.Input((6,)), *stack, top]), input_axis=-1)


def write(path):
    keras.utils.set_random_seed(0)
    model = build()
    model.fit(X, Y, 128, 6, 0, context=WHO)
    model.adapt(NEW_X[:24], "stale", NEW_Y[:24])
    state = model.get_context("stale")
    model.fit(X, Y, 128, 1, 0, context=WHO)
    model.adapt(NEW_X[:48], 7, NEW_Y[:48])
    model.remove("bo")
    record(model, [LATER[:6], model.encode(ASKED)], path)
    expected = json.loads(path.with_suffix(".json").read_text()) | {
        "lineage": model.lineage,
        "version": model.version,
        "state": {key: value.tolist() for key, value in state.items()},
        "profile": model.profile(7).tolist(),
    }
    model.adapt(LATER, "later")
    expected["later"] = predict(model, LATER[:6], "later").tolist()
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "context_model_2")

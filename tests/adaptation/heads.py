"""Contexts with made-up statistics and classifiers, for tests that do not depend on `adapt`."""

import keras
import numpy as np

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def add_user(model, name, seed=0):
    """Adds a context whose every table is random, and returns its state."""
    random, state = np.random.default_rng(seed), model.get_context(model.contexts[0])
    for key, value in state.items():
        if key[0].isdigit() or key.startswith("head/"):
            state[key] = random.uniform(0.3, 0.9, value.shape).astype("float32")
    state["rows"] = np.array(50)
    model.set_context(name, state)
    return state


def run(model, inputs, **options):
    return keras.ops.convert_to_numpy(model(inputs, **options))


def run_as(model, x, name):
    return run(model, [x, model.encode([name] * len(keras.tree.flatten(x)[0]))])

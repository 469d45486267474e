"""Saves a FedWon run with 1 x 1 filters: `python -m tests.saved.write_single_weights FOLDER`."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_sbn import federated

X, Y = np.sin(np.arange(128, dtype="float32")).reshape(8, 4, 4, 1), np.arange(8) % 2


def build():
    images = keras.Input((4, 4, 1))
    branches = [layers.Conv2D(2, size, padding="same")(images) for size in (1, 3)]
    x = layers.Flatten()(layers.Concatenate()(branches))
    model = federated.Strategy("fedwon").prepare(keras.Model(images, layers.Dense(1)(x)))
    model.compile("sgd", "mse", jit_compile=False)
    return model


def write(path):
    model, clients = build(), {"north": federated.Client(X, Y)}
    checkpoint = path.with_suffix(".checkpoint")
    federated.Simulation(model, clients, "fedwon", rounds=1, checkpoint=checkpoint).run()
    model.optimizer = None
    model.save_weights(path.with_suffix(".weights.h5"))
    path.with_suffix(".json").write_text(json.dumps(model.predict_on_batch(X).tolist()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "single_weights_1")

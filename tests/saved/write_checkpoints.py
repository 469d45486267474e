"""Saves round 1 of 2 of each strategy: `python -m tests.saved.write_checkpoints FOLDER`."""

import json
import sys
from pathlib import Path

import keras
from keras import layers

from keras_sbn import federated
from tests.saved.write_weights import IMAGES, LABELS

STRATEGIES = ["standalone", "fedavg", "fedprox", "fedavg-gn", "fedavg-ln"]
STRATEGIES += ["silobn", "fixbn", "fedbn", "fedwon"]


def simulation(strategy, checkpoint):
    stack = [layers.Conv2D(4, 2), layers.BatchNormalization(momentum=0.5), layers.ReLU()]
    stack += [layers.Reshape((9, 4)), layers.Conv1D(2, 3, 3), layers.Flatten()]
    network = keras.Sequential([keras.Input((4, 4, 2)), *stack, layers.Dense(3, "softmax")])
    model = federated.Strategy(strategy).prepare(network)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", jit_compile=False)
    clients = {
        "north": federated.Client(IMAGES[:32], LABELS[:32]),
        "south": federated.Client(IMAGES[32:] + 1, LABELS[32:]),
    }
    return federated.Simulation(model, clients, strategy, rounds=2, checkpoint=checkpoint)


def predictions(run):
    return [
        run.model_for(name).predict_on_batch(IMAGES[:2]).tolist() for name in ("north", "south")
    ]


def write(folder):
    keras.utils.set_random_seed(0)
    expected = {}
    for strategy in STRATEGIES:
        run = simulation(strategy, folder / f"{strategy}.checkpoint")
        run.run(until=1, verbose=False)
        expected[strategy] = predictions(run)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "checkpoints_1")

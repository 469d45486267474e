"""Saves a model and a server's changes to it: `python -m tests.saved.write_state NEW_FOLDER`."""

import asyncio
import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_sbn

ROWS = (np.arange(96, dtype="float32").reshape(32, 3) * 7 % 11 - 5) / 4


def write(folder):
    from keras_sbn_serve.batching import Batcher
    from keras_sbn_serve.changes import Changes
    from keras_sbn_serve.keras_file import KerasModel

    keras.utils.set_random_seed(0)
    stack = [layers.BatchNormalization(), layers.Dense(4, "tanh"), layers.BatchNormalization()]
    network = keras.Sequential([keras.Input((3,), name="x"), *stack, layers.Dense(2, "softmax")])
    model = keras_sbn.ContextModel(network, [1, 2, 3], per_context_affine=True)
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    model.fit(ROWS, np.arange(32) % 2, context=np.arange(32) % 3 + 1, epochs=2, verbose=0)
    folder.mkdir()
    model.save(path := folder / "model.keras")

    # The answers come from the same calls on the model itself, and not from the files.
    changes = Changes(Batcher(KerasModel(path, 1)), path, folder / "state", 10)
    for name, x in [(2, ROWS[:24] + 1), (7, ROWS * 2), ("../Zoë", ROWS[:28] - 1)]:
        labels = np.arange(len(x)) % 3 - 1 if name == 7 else None
        asyncio.run(changes.measure(str(name), {"x": x}, labels, afresh=True))
        model.adapt(x, name, labels)
    asyncio.run(changes.remove("1"))
    model.remove(1)
    changes.close()
    (folder / "state/lock").unlink(missing_ok=True)
    expected = [
        [name, rows, model.predict(ROWS[:2], context=name, verbose=0).tolist()]
        for name, rows in model.rows_seen.items()
    ]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Saves weights files and contexts' states: `python -m tests.saved.write_weights FOLDER`.

Such a file holds no architecture, so it must load into what the same line of code builds later.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_sbn
from keras_sbn import models

ROWS = np.arange(96)
SIGNALS = np.sin(np.arange(96 * 32) ** 2 % 97).reshape(96, 16, 2).astype("float32")
SIGNALS *= (1 + ROWS % 3)[:, None, None]
IMAGES, LABELS, IDS = SIGNALS.reshape(96, 4, 4, 2), ROWS % 3, (ROWS // 48).astype("int32")


def own_layers():
    images, context = keras.Input((4, 4, 2)), keras.Input((), dtype="int32")
    x = layers.ReLU()(keras_sbn.WSConv2D(3, 3)(images))
    x = keras_sbn.SupervisedBatchNormalization(2)([x, context])
    return keras.Model([images, context], layers.Dense(3, "softmax")(layers.Flatten()(x)))


def residual():
    x = images = keras.Input((4, 4, 2))
    for _ in range(2):
        branch = layers.Conv2D(2, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.Add()([x, layers.BatchNormalization()(branch)]))
    return keras.Model(images, layers.Dense(3, "softmax")(layers.Flatten()(x)))


def vit():
    sizes = {"patch_size": 2, "width": 2, "depth": 1, "num_heads": 1, "key_dim": 2}
    return models.vit((4, 4, 2), 3, normalization="sbn", num_contexts=2, head_units=(), **sizes)


def sequential():
    stack = [layers.BatchNormalization(), layers.Flatten(), layers.Dense(4, "tanh")]
    stack += [layers.BatchNormalization(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((16, 2)), *stack])


def nested():
    signals = keras.Input((16, 2))
    x = layers.Flatten()(layers.BatchNormalization()(layers.Conv1D(2, 3, 4)(signals)))
    top = keras.Sequential([layers.BatchNormalization(), layers.Dense(3), layers.Softmax()])
    return keras.Model(signals, top(x))


PLAIN = {
    "own_layers": (own_layers, [IMAGES, IDS]),
    "vit": (vit, [IMAGES, IDS]),
    "converted": (lambda: keras_sbn.convert(residual(), 2), [IMAGES, IDS]),
    "norm_free": (lambda: keras_sbn.to_norm_free(residual()), IMAGES),
}
NAMED = {
    "sequential": lambda: keras_sbn.ContextModel(sequential(), ["a", "b"]),
    "nested": lambda: keras_sbn.ContextModel(nested(), ["a", "b"], per_context_affine=True),
}


def compiled(model):
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    return model


def write(folder):
    keras.utils.set_random_seed(0)
    folder.mkdir()
    expected = {}
    for name, (build, inputs) in PLAIN.items():
        model = compiled(build())
        model.fit(inputs, LABELS, epochs=3, verbose=0)
        model.save_weights(folder / f"{name}.weights.h5")
        expected[name] = model.predict(inputs, verbose=0)[46:50].tolist()
    for name, build in NAMED.items():
        model = compiled(build())
        model.fit(SIGNALS, LABELS, context=np.array(["a", "b"])[IDS], epochs=3, verbose=0)
        model.adapt(2 * SIGNALS + 1, "new")
        model.save_weights(folder / f"{name}.weights.h5")
        model.adapt(SIGNALS - 1, "later")
        state = {key: value.tolist() for key, value in model.get_context("later").items()}
        found = model.predict(SIGNALS[:4], context=["a", None, "new", "later"], verbose=0)
        expected[name] = {"state": state, "predictions": found.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "weights_1")

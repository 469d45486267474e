"""Trains a hand-written vision transformer on CIFAR-100, with each norm at its defaults.

The network is that of the keras.io example, made smaller, and the contexts are the superclasses.
"""

import argparse
import os

import keras
import numpy as np
from keras import layers, ops

from keras_sbn import SupervisedBatchNormalization, datasets

CONTEXTS = 20
NORMS = ("ln", "sbn", "sbn, gamma from 1")
Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # Images, labels and contexts.


def network(
    norm: str, shape: tuple[int, ...], classes: int, patch: int, width: int, depth: int, head: int
) -> keras.Model:
    images, context = keras.Input(shape), keras.Input((), dtype="int32")

    def normalize(x: keras.KerasTensor) -> keras.KerasTensor:
        if norm == "ln":
            return layers.LayerNormalization(epsilon=1e-6)(x)
        gamma = None if norm == "sbn" else "ones"
        return SupervisedBatchNormalization(CONTEXTS, gamma_initializer=gamma)([x, context])

    def mlp(x: keras.KerasTensor, widths: tuple[int, ...], dropout: float) -> keras.KerasTensor:
        for units in widths:
            x = layers.Dropout(dropout)(layers.Dense(units, "gelu")(x))
        return x

    patches = ops.image.extract_patches(images, patch)
    x = layers.Dense(width)(layers.Reshape((-1, patches.shape[-1]))(patches))
    places = ops.zeros_like(context)[:, None] + np.arange(x.shape[1], dtype="int32")
    x = x + layers.Embedding(x.shape[1], width)(places)
    for _ in range(depth):
        tokens = normalize(x)
        x = x + layers.MultiHeadAttention(4, width // 4, dropout=0.1)(tokens, tokens)
        x = x + mlp(normalize(x), (2 * width, width), 0.1)
    x = layers.Dropout(0.5)(layers.Flatten()(normalize(x)))
    return keras.Model([images, context], layers.Dense(classes)(mlp(x, (head, head // 2), 0.5)))


def accuracy(norm: str, train: Rows, test: Rows, seed: int, epochs: int, **size: int) -> float:
    keras.utils.set_random_seed(seed)
    (images, labels, contexts), (test_images, test_labels, test_contexts) = train, test
    mean, deviation = images.mean((0, 1, 2)), images.std((0, 1, 2))
    model = network(norm, images.shape[1:], int(labels.max()) + 1, **size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-3, 1e-4), loss)
    model.fit([(images - mean) / deviation, contexts], labels, 128, epochs, verbose=0)
    logits = model.predict([(test_images - mean) / deviation, test_contexts], 128, verbose=0)
    return float(np.mean(logits.argmax(1) == test_labels))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.own_vit", description=__doc__)
    parser.add_argument("--data", default=os.environ.get("KERAS_SBN_DATA"), help="the data folder")
    parser.add_argument("--norms", nargs="+", choices=NORMS, default=NORMS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    data = datasets.load("cifar100", args.data, max_train=5000, max_test=2000)
    train = data.x_train.astype("float32"), data.y_train, data.context_train
    test = data.x_test.astype("float32"), data.y_test, data.context_test
    for norm in args.norms:
        found = accuracy(norm, train, test, args.seed, 4, patch=8, width=64, depth=2, head=512)
        print(f"{norm}: {found:.1%}", flush=True)


if __name__ == "__main__":
    main()

"""Ways to predict with an SBN model when the context is not known, beside BN.

eq4         the layer's own -1: each layer forms its own posterior
shared      one posterior for all layers, from the first layer's statistics
classifier  a small context classifier, whose probabilities are the memberships
hard        the same classifier's most likely context

Both methods start from the same kernels, and the last epoch is scored. The network and the rate
were chosen on 1,000 further training images of each real domain.
"""

import argparse
import math
from collections import defaultdict

import keras
import numpy as np
from keras import layers
from scipy.special import softmax

from keras_sbn import SupervisedBatchNormalization, datasets

BATCH_SIZE = 64
LEARNING_RATE = 1e-2
MOMENTUM = 0.9  # With the default, 0.99, BN's moving statistics lag behind in so short a run.


def build(method: str, data: datasets.Dataset) -> keras.Model:
    image = keras.Input(data.x_train.shape[1:], name="image")
    context = keras.Input((), dtype="int32", name="context")
    x = layers.Rescaling(1 / 255)(image)
    for filters, pool in [(16, True), (32, True), (64, True), (64, False)]:
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        if method == "sbn":
            norm = SupervisedBatchNormalization(len(data.context_names), momentum=MOMENTUM)
            x = norm([x, context])
        else:
            x = layers.BatchNormalization(momentum=MOMENTUM)(x)
        x = layers.MaxPooling2D()(x) if pool else x
        x = layers.ReLU()(x)
    x = layers.GlobalAveragePooling2D()(x)
    x = layers.Dense(len(data.class_names), activation="softmax")(x)
    return keras.Model([image, context] if method == "sbn" else image, x)


def train(method: str, data: datasets.Dataset, epochs: int, seed: int) -> keras.Model:
    print(f"\nTraining {method}, seed {seed}", flush=True)
    keras.utils.set_random_seed(seed)
    model = build(method, data)
    steps = epochs * math.ceil(len(data.x_train) / BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, steps)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    inputs = [data.x_train, data.context_train] if method == "sbn" else data.x_train
    model.fit(inputs, data.y_train, batch_size=BATCH_SIZE, epochs=epochs, verbose=2)
    return model


def accuracies(model: keras.Model, inputs: object, data: datasets.Dataset) -> list[float]:
    """Test accuracy in each context, then their mean, in percent."""
    right = model.predict(inputs, batch_size=256, verbose=0).argmax(axis=1) == data.y_test
    scores = [100 * right[data.context_test == k].mean() for k in range(len(data.context_names))]
    return [*scores, np.mean(scores)]


def print_table(columns: list[str], results: dict[str, list[list[float]]]) -> None:
    print(f"\n{'Test accuracy, %':<16}", *(f"{column:>12}" for column in columns))
    for method, runs in results.items():
        cells = [
            f"{seeds.mean():.1f}" + (f" +- {seeds.std(ddof=1):.1f}" if len(seeds) > 1 else "")
            for seeds in np.transpose(runs)
        ]
        print(f"{method:<16}", *(f"{cell:>12}" for cell in cells))


def shared_posterior(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """The contexts' posterior at the first norm, whose input does not depend on the context."""
    norm = next(x for x in model.layers if isinstance(x, SupervisedBatchNormalization))
    x = keras.Model(model.inputs[0], norm.input[0]).predict(images, batch_size=256, verbose=0)
    mean, variance = norm.moving_mean.numpy(), norm.moving_variance.numpy() + norm.epsilon
    squares = (x.mean(axis=(1, 2))[:, None] - mean) ** 2 + x.var(axis=(1, 2))[:, None]
    terms = x.shape[1] * x.shape[2] * (squares / variance + np.log(variance))
    return softmax(np.log(norm.priors.numpy()) - 0.5 * terms.sum(axis=2), axis=1)


def context_classifier(data: datasets.Dataset, epochs: int) -> keras.Model:
    model = keras.Sequential([keras.Input(data.x_train.shape[1:]), layers.Rescaling(1 / 255)])
    for filters in (8, 16):
        model.add(layers.Conv2D(filters, 3, strides=2, activation="relu"))
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(len(data.context_names), "softmax"))
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    model.fit(data.x_train, data.context_train, batch_size=64, epochs=epochs, verbose=0)
    return model


def with_memberships(model: keras.Model, num_contexts: int) -> keras.Model:
    """The same layers, fed `(N, K)` memberships in place of ids."""
    images, soft = keras.Input(model.inputs[0].shape[1:]), keras.Input((num_contexts,))
    return keras.models.clone_model(model, [images, soft], clone_function=lambda layer: layer)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="a folder with the four digit sets; default: simulated ones")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run per seed")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.data is None:
        data = datasets.load_simulated_digits()
    else:
        domains = ["mnist", "usps", "svhn", "mnist_m"]
        data = datasets.load_domains(domains, args.data, image_size=24, max_train=2000)

    x, size = data.x_test, len(data.context_names)
    results, found = defaultdict(list), defaultdict(list)
    for seed in args.seeds:
        bn, sbn = (train(method, data, args.epochs, seed) for method in ("bn", "sbn"))
        soft = with_memberships(sbn, size)
        guesses = context_classifier(data, args.epochs).predict(x, batch_size=256, verbose=0)
        shared = shared_posterior(sbn, x)
        for method, model, inputs in [
            ("bn", bn, x),
            ("sbn, ids known", sbn, [x, data.context_test]),
            ("eq4", sbn, [x, np.full(len(x), -1)]),
            ("shared", soft, [x, shared]),
            ("classifier", soft, [x, guesses]),
            ("hard", sbn, [x, guesses.argmax(axis=1)]),
        ]:
            results[method].append(accuracies(model, inputs, data))
        for method, memberships in (("shared", shared), ("classifier", guesses)):
            found[method].append(100 * np.mean(memberships.argmax(axis=1) == data.context_test))
    print_table([*data.context_names, "mean"], results)
    for method, shares in found.items():
        print(f"{method} names the context of {np.mean(shares):.1f}% of the rows")


if __name__ == "__main__":
    main()

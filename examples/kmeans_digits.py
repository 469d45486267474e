"""What k-means contexts are worth on four digit domains whose ids are withheld.

Trains one small CNN in each way, and scores it on validation rows, by which to choose a recipe,
and on test rows. A method is a source of contexts, then their number, then `+affine` for a gamma
and beta per context:

bn            no contexts
bn-per-image  no contexts, and each image's channels standardized: the cheap rival
pixels4       k-means on the pixels
channels4     k-means on each image's channel means and log deviations
edges4        the same, and the strength of its edges
ids4          the true domains
"""

import argparse
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_sbn import KMeansAssignment, KMeansContexts, convert, datasets
from keras_sbn.runtime.shuffling import ShuffledBatches

DOMAINS = ["mnist", "usps", "svhn", "mnist_m"]
BATCH_SIZE = 64
METHODS = ["bn", "bn-per-image"] + [
    contexts + affine
    for contexts in ["pixels4", "channels4", "channels8", "edges4", "ids4"]
    for affine in ["", "+affine"]
]


def channel_statistics(images: Any) -> Any:
    return ops.concatenate([ops.mean(images, (1, 2)), ops.log(1 + ops.std(images, (1, 2)))], -1)


def with_edges(images: Any) -> Any:
    edges = ops.mean(ops.abs(images[:, 1:] - images[:, :-1]), (1, 2))
    return ops.concatenate([channel_statistics(images), ops.log(1 + edges)], -1)


def cnn(shape: tuple[int, ...], per_image: bool) -> keras.Model:
    model = keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 255)])
    if per_image:
        model.add(layers.GroupNormalization(shape[-1], center=False, scale=False))
    for filters, strides in [(16, 2), (32, 1), (64, 2), (64, 2)]:
        model.add(layers.Conv2D(filters, 3, strides, "same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10, "softmax"))
    return model


def build(method: str, x_train: np.ndarray) -> keras.Model:
    model = cnn(x_train.shape[1:], per_image=method == "bn-per-image")
    if method.startswith("bn"):
        return model
    source, count, affine = re.split(r"(\d+)", method)
    assignment: Any = None if source == "ids" else KMeansAssignment(int(count))
    if source in ("channels", "edges"):
        describe = channel_statistics if source == "channels" else with_edges
        standardize = layers.Normalization()
        standardize.adapt(describe(x_train))
        assignment = assignment(standardize(describe(model.inputs[0])))
    return convert(model, int(count), assignment, per_context_affine=bool(affine))


def run(method: str, seed: int, splits: list, epochs: int) -> list[float]:
    """Trains on the first of `splits`, and returns the accuracy on each of the others."""
    keras.utils.set_random_seed(seed)
    model = build(method, splits[0][0])
    (x, y), *held_out = [([x, ids] if "ids" in method else x, y) for x, ids, y in splits]
    rate = keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(y) / BATCH_SIZE)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    callbacks = [] if method.startswith(("bn", "ids")) else [KMeansContexts(x, seed=seed)]
    batches = ShuffledBatches((x, y), BATCH_SIZE, seed)
    model.fit(batches, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return [100 * np.mean(model.predict(x, 200, verbose=0).argmax(1) == y) for x, y in held_out]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help=f"the folder that holds {DOMAINS}")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="METHOD")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        data = datasets.load_domains(
            DOMAINS, args.data, image_size=16, max_train=2500, max_test=1500
        )
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))

    rows = data.x_train.astype("float32"), data.context_train, data.y_train
    cut = len(data.y_train) * 3 // 5
    test = data.x_test.astype("float32"), data.context_test, data.y_test
    splits = [[part[:cut] for part in rows], [part[cut:] for part in rows], test]
    print(f"{'method':18}{'validation':>12}{'test':>14}")
    for method in args.methods:
        scores = np.array([run(method, seed, splits, args.epochs) for seed in args.seeds])
        cells = [f"{column.mean():.1f} ± {column.std():.1f}" for column in scores.T]
        print(f"{method:18}{cells[0]:>12}{cells[1]:>14}", flush=True)


if __name__ == "__main__":
    main()

"""Prints the cost of `adapt` and `update`, in `predict`s, and how it grows with the contexts.

Run it as `python -m benchmarks.adapting`, with KERAS_BACKEND set. Only `--deep` times compiling.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import keras
import numpy as np

from benchmarks.timing import medians
from keras_sbn import ContextModel, models

CLASSES = 6
STREAM_STEP = 16


def trained(rows: int) -> tuple[ContextModel, np.ndarray]:
    """A model that has learnt its classes, so that `adapt` takes every step, and rows for it."""
    x = np.random.default_rng(0).normal(size=(rows, 24, 8)).astype("float32")
    x[np.arange(rows), :, np.arange(rows) % CLASSES] += 2
    model = ContextModel(models.sensor_cnn((24, 8), CLASSES), ["a", "b"])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, np.arange(rows) % CLASSES, 128, 3, 0, context=np.repeat(["a", "b"], rows // 2))
    return model, x


def adapt_cost(model: ContextModel, x: np.ndarray, seconds: float) -> str:
    steps: dict[str, Callable[[], object]] = {
        "adapt": partial(model.adapt, x, context="new"),
        "predict": partial(model.predict, x, len(x), context="a", verbose=0),
    }
    times = medians(steps, seconds)
    adapting, predicting = times["adapt"], times["predict"]
    return f"{adapting / predicting:.1f} ({adapting:.1f} / {predicting:.1f} ms)"


def update_cost(model: ContextModel, x: np.ndarray) -> float:
    """Over the second half of a stream of `x`, with each part predicted and then learned from."""
    spent = []
    for part in np.split(x, len(x) // STREAM_STEP):
        start = time.perf_counter()
        model.predict(part, context="a", verbose=0)
        middle = time.perf_counter()
        model.update(part, context="stream")
        spent.append((middle - start, time.perf_counter() - middle))
    predicting, updating = np.sum(spent[len(spent) // 2 :], axis=0)
    return updating / predicting


def growth(contexts: int, seconds: float) -> list[str]:
    (few, x), (many, _) = trained(128), trained(128)
    times = []
    for k in range(contexts - len(many.contexts)):
        start = time.perf_counter()
        many.adapt(x, context=k)
        times.append(1000 * (time.perf_counter() - start))
    for k in range(10 - len(few.contexts)):
        few.adapt(x, context=k)
    steps: dict[str, Callable[[], object]] = {
        "few": partial(few.predict, x, len(x), context=0, verbose=0),
        "many": partial(many.predict, x, len(x), context=0, verbose=0),
    }
    predicting = medians(steps, seconds)
    return [
        f"`adapt`, median of the first and last 20 of {contexts} contexts, ms | "
        f"{statistics.median(times[:20]):.1f}, {statistics.median(times[-20:]):.1f}",
        f"`predict` with 10 and {contexts} contexts, ms | "
        f"{predicting['few']:.1f}, {predicting['many']:.1f}",
    ]


def first_calls() -> float:
    """`set_reference` and two `adapt` calls on a new ResNet50, in its own first `predict`s."""
    network = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=CLASSES)
    x = np.random.default_rng(0).normal(size=(64, 32, 32, 3)).astype("float32")
    model, start = ContextModel(network, ["a"]), time.perf_counter()
    network.predict(x, verbose=0)
    middle = time.perf_counter()
    model.set_reference(x, np.arange(64) % CLASSES, context="a")
    for rows in 48, 20:
        model.adapt(x[:rows], context="new")
    return (time.perf_counter() - middle) / (middle - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, default=0, help="also time so many, such as 1000")
    parser.add_argument("--deep", action="store_true", help="also time ResNet50")
    parser.add_argument("--seconds", type=float, default=2, help="per row: %(default)s")
    args = parser.parse_args(argv)
    print(f"keras {keras.version()} on {keras.backend.backend()}\n\n| Case | Cost |\n|---|---:|")
    small, x = trained(2048)
    print(f"| `adapt`, sensor network, 128 rows | {adapt_cost(small, x[:128], args.seconds)} |")
    print(f"| `update`, sensor network | {update_cost(small, x):.1f} |", flush=True)
    if args.contexts:
        print(*(f"| {line} |" for line in growth(args.contexts, args.seconds)), sep="\n")
    if args.deep:
        print(f"| The first `set_reference` and two `adapt`, ResNet50 | {first_calls():.1f} |")


if __name__ == "__main__":
    main()

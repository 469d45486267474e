"""What adapting gains over BN on held-out contexts, by the rows and labels that it is given.

    python -m benchmarks.new_subjects --data DATA --results RESULTS [uci_emg hapt ...]

The folds and rows are those of benchmarks/protocol.py. Trained weights and scores are kept in
RESULTS, and are not made again. benchmarks/peers.py has the field's own tools on the same rows.
"""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.special import log_softmax
from scipy.stats import spearmanr

from benchmarks import protocol
from benchmarks.protocol import BATCH_SIZE, FOLDS, Data
from keras_sbn import ContextModel, models
from keras_sbn.runtime.files import replacing

SETS = ["uci_emg", "emg_days", "hapt", "mitbih", "cwru"]
# Two gestures of uci_emg, drowned in noise of so many deviations, stand in for signals such as EEG.
NOISY, NOISE = "noisy_emg", 2.5


def lstm(shape: tuple[int, ...], classes: int) -> keras.Model:
    return keras.Sequential(
        [keras.Input(shape), keras.layers.LSTM(64), keras.layers.Dense(classes)]
    )


# Each method's network, and whether it is trained by context or as it is, and then wrapped.
METHODS: dict[str, tuple[Callable[..., keras.Model], bool]] = {
    "wrapped": (models.sensor_cnn, False),
    "sensor_cnn": (models.sensor_cnn, True),
    "band_power_net": (models.band_power_net, True),
    "lstm": (lstm, False),
}
# Normal and ventricular beats, whose mean F1 is the score on mitbih.
NORMAL, VENTRICULAR = 0, 2

# By what a context was given: the confusion matrix of its later rows, their log loss, and the
# confidence that was reported.
Scores = dict[str, dict[str, Any]]


def load(folder: Path, name: str) -> Data:
    if name != NOISY:
        return protocol.load(folder / f"{name}.npz")
    data = protocol.load(folder / "uci_emg.npz")
    data = data.where(data.y >= 4)
    x = data.x + np.random.default_rng(0).normal(scale=NOISE, size=data.x.shape)
    return data._replace(x=(x / x.std()).astype("float32"), y=data.y - 4)


def trained(method: str, train: Data, classes: int, seed: int, steps: int, path: Path) -> Any:
    build, by_context = METHODS[method]
    keras.utils.set_random_seed(seed)
    model, names = build(train.x.shape[1:], classes), np.unique(train.context)
    model = ContextModel(model, names) if by_context else model
    if path.exists():
        model.load_weights(path)
    else:
        protocol.compiled(model, train, steps).fit(
            train.x,
            train.y,
            batch_size=BATCH_SIZE,
            epochs=protocol.epochs(train, steps),
            verbose=0,
            **{"context": train.context} if by_context else {},
        )
        model.optimizer = None
        model.save_weights(path)
    if not by_context:
        model = ContextModel(model, names, input_axis=-1 if method == "lstm" else None)
    model.set_reference(train.x, train.y, train.context, batch_size=BATCH_SIZE)
    return model


def choices(first: Data, seed: int) -> Iterator[tuple[str, Data, bool]]:
    """The rows of a first session to adapt on, and whether their labels come with them."""
    random = np.random.default_rng(seed)
    yield "no labels", first, False
    for count in 1, 5, 20:
        yield f"{count} labels", protocol.labelled(first, count), True
    order = random.permutation(np.unique(first.y))
    yield "half", first.where(np.isin(first.y, order[: -(-len(order) // 2)])), False
    yield "one class", first.where(np.flatnonzero(first.y == order[-1])[:32]), False
    yield "8 rows", first.where(random.permutation(len(first.y))[:8]), False


def scored(model: ContextModel, rows: Data, context: str | None) -> dict[str, Any]:
    padded = rows.x[np.arange(len(rows.y) + -len(rows.y) % BATCH_SIZE) % len(rows.y)]
    ids = np.full(BATCH_SIZE, model.encode(context))
    parts = [model.predict_on_batch([x, ids]) for x in np.split(padded, len(padded) // BATCH_SIZE)]
    logits = np.concatenate(parts)[: len(rows.y)]
    confusion = np.zeros((logits.shape[1],) * 2, int)
    np.add.at(confusion, (rows.y, logits.argmax(axis=1)), 1)
    loss = -log_softmax(logits, axis=1)[np.arange(len(rows.y)), rows.y].mean()
    return {"confusion": confusion.tolist(), "loss": float(loss)}


def run(model: ContextModel, held_out: Data, seed: int, swap: bool) -> list[Scores]:
    found = []
    for name, first, later in protocol.new_contexts(held_out):
        if swap:
            first, later = later.where(np.arange(len(later.y))[: len(first.y)]), first
        scores = {"not adapted": scored(model, later, None)}
        for choice, rows, has_labels in choices(first, 1000 * seed + name):
            report: Any = model.adapt(rows.x, "new", rows.y if has_labels else None)
            scores[choice] = scored(model, later, "new") | {"confidence": report.confidence}
        found.append(scores)
    return found


def fold_scores(
    args: argparse.Namespace, name: str, method: str, seed: int, fold: int
) -> list[Scores]:
    stem = args.results / f"{name}-{method}-{args.steps}-{seed}-{fold}"
    if not (path := stem.with_suffix(".tune.json" if args.tune else ".json")).exists():
        data = load(args.data, name)
        (train, held_out), classes = protocol.split(data, fold), int(data.y.max()) + 1
        weights = stem.with_suffix(".weights.h5")
        model = trained(method, train, classes, seed, args.steps, weights)
        with replacing(path) as temporary:
            scores = run(model, held_out, seed, args.tune)
            Path(temporary).write_text(json.dumps(scores))
    return json.loads(path.read_text())


def summary(name: str, seeds: dict[str, list[list[Scores]]]) -> Iterator[str]:
    """Means over contexts, with their deviation over seeds. BN is "wrapped", "not adapted"."""

    def table(method: str, choice: str, key: str = "confusion") -> np.ndarray:
        return np.array([[scores[choice][key] for scores in seed] for seed in seeds[method]])

    def accuracies(confusions: np.ndarray) -> np.ndarray:
        return 100 * np.trace(confusions, axis1=2, axis2=3) / confusions.sum(axis=(2, 3))

    def score(confusions: np.ndarray) -> np.ndarray:
        if name != "mitbih":
            return accuracies(confusions).mean(axis=1)
        total, at = confusions.sum(axis=1), [NORMAL, VENTRICULAR]
        return np.mean(200 * total[:, at, at] / (total.sum(1) + total.sum(2))[:, at], axis=1)

    base = table("wrapped", "not adapted")
    yield f"{name}, {base.shape[1]} contexts: score, gain over BN, worst context's gain, log loss"
    for method, (first, *_) in seeds.items():
        for choice in first[0]:
            found = table(method, choice)
            scores, gains = score(found), score(found) - score(base)
            worst = (accuracies(found) - accuracies(base)).mean(axis=0).min()
            deviation = scores.std(ddof=len(found) > 1)
            line = (
                f"{method:<15}{choice:<12}{scores.mean():6.1f} ± {deviation:.1f}"
                f"{gains.mean():+7.1f}{worst:+7.1f}{table(method, choice, 'loss').mean():6.2f}"
            )
            if name == "mitbih":
                beats = found[:, :, VENTRICULAR].sum(axis=(0, 1))
                line += f"  recall of V {100 * beats[VENTRICULAR] / beats.sum():.1f}"
            if choice == "no labels":
                pairs = zip(table(method, choice, "confidence"), accuracies(found), strict=True)
                line += f"  Spearman {np.mean([spearmanr(*pair)[0] for pair in pairs]):.2f}"
            yield line


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=SETS, help=f".npz files in DATA, or {NOISY}")
    folder = os.environ.get("KERAS_SBN_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--results", type=Path, required=True, help="a folder for finished runs")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["sensor_cnn", "band_power_net"]
    )
    parser.add_argument("--seeds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=protocol.STEPS, help="default: %(default)s")
    parser.add_argument(
        "--tune",
        action="store_true",
        help="adapt on later rows and score the first session, which no reported figure scores",
    )
    args = parser.parse_args(argv)
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        seeds = {
            method: [
                [x for fold in range(FOLDS) for x in fold_scores(args, name, method, seed, fold)]
                for seed in range(args.seeds)
            ]
            for method in dict.fromkeys(["wrapped", *args.methods])
        }
        print(*summary(name, seeds), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()

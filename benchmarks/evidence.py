"""Runs `compare` on held-out contexts of real data sets, and prints one table of all the gains.

    python -m benchmarks.evidence --data DATA --results RESULTS [emg hapt ...]

Each data set and seed is saved in RESULTS as it finishes, and is not run again. Within a data
set, every method has the same network, optimizer and number of steps, and none was tuned,
except for the rate of `bn+finetune`.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_sbn import datasets, models
from keras_sbn.evaluation.advice import choose
from keras_sbn.evaluation.outcomes import Outcomes, decimals
from keras_sbn.evaluation.report import ComparisonReport
from keras_sbn.evaluation.scorer import Trial
from keras_sbn.evaluation.study import Study
from keras_sbn.runtime.files import replacing

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import compare_contexts


class Case(NamedTuple):
    network: keras.Model
    x: np.ndarray
    y: np.ndarray
    contexts: np.ndarray
    # Contexts are dealt to this many folds in turn.
    folds: int
    epochs: int
    batch_size: int = 128
    scoring: str | None = None
    labels_per_class: int | None = None


def read(path: Path, shuffled: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs standardized once over all rows, targets and contexts."""
    with np.load(path) as data:
        x, y, ids = data["x"].astype("float32"), data["y"], data["context"]
        names = data["context_names"]
    rows = np.random.default_rng(0).permutation(len(y)) if shuffled else np.arange(len(y))
    axes = tuple(range(x.ndim - 1))
    x = (x - x.mean(axes, "float64")) / x.std(axes, "float64")
    return x[rows].astype("float32"), y[rows], names[ids[rows]]


def mlp(features: int, outputs: int, *tail: keras.Layer) -> keras.Model:
    stack = [keras.Input((features,)), keras.layers.BatchNormalization(momentum=0.9)]
    for _ in range(2):
        stack.append(keras.layers.Dense(64, use_bias=False))
        stack += [keras.layers.BatchNormalization(momentum=0.9), keras.layers.ReLU()]
    return keras.Sequential([*stack, keras.layers.Dropout(0.2), keras.layers.Dense(outputs), *tail])


def sensors(file: str, epochs: int, folder: Path) -> Case:
    x, y, contexts = read(folder / file)
    return Case(models.sensor_cnn(x.shape[1:], 6), x, y, contexts, 3, epochs)


def labelled(make_network: Callable[..., keras.Model], folder: Path) -> Case:
    x, y, contexts = read(folder / "uci_emg.npz")
    return Case(make_network(x.shape[1:], 6), x, y, contexts, 3, 30, labels_per_class=5)


def gas(folder: Path, shuffled: bool = False) -> Case:
    x, y, contexts = read(folder / "gas_drift.npz", shuffled)
    return Case(mlp(x.shape[1], 6), x, y, contexts, folds=3, epochs=8)


def parkinsons(folder: Path) -> Case:
    x, y, contexts = read(folder / "parkinsons.npz")
    network = mlp(x.shape[1], 1, keras.layers.Rescaling(10, offset=30))  # to the rating's range
    return Case(network, x, y, contexts, folds=3, epochs=8, scoring="neg_mean_absolute_error")


def hospitals(folder: Path) -> Case:
    x, y, sites = compare_contexts.read_heart(folder / "heart_disease.csv")
    return Case(mlp(x.shape[1], 2), x, y, np.array(sites), folds=4, epochs=15, batch_size=64)


def digits(folder: Path) -> Case:
    domains = ["mnist", "usps", "svhn", "mnist_m"]
    data = datasets.load_domains(domains, folder, image_size=16, max_train=1000)
    network = compare_contexts.cnn(data.x_train.shape[1:], 10)
    names = np.array(data.context_names)[data.context_train]
    return Case(network, data.x_train, data.y_train, names, folds=4, epochs=8, batch_size=64)


CASES: dict[str, Callable[[Path], Case]] = {
    "emg": partial(sensors, "uci_emg.npz", 30),
    "emg-labels": partial(labelled, models.band_power_net),
    "emg-labels-cnn": partial(labelled, models.sensor_cnn),
    "hapt": partial(sensors, "hapt.npz", 12),
    "gas": gas,
    "gas-shuffled": partial(gas, shuffled=True),
    "parkinsons": parkinsons,
    "hospitals": hospitals,
    "digits": digits,
}


def make_study(case: Case, seeds: int) -> Study:
    fold = np.unique(case.contexts, return_inverse=True)[1] % case.folds
    cv = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(case.folds)]
    # The folds differ in size, and the rate must not reach 0 before the largest has finished.
    rows = max(len(train) for train, _ in cv)
    rate = keras.optimizers.schedules.CosineDecay(5e-3, case.epochs * -(-rows // case.batch_size))
    softmax = getattr(case.network.layers[-1], "activation", None) is keras.activations.softmax
    loss = "mae" if case.scoring else keras.losses.SparseCategoricalCrossentropy(not softmax)
    case.network.compile(keras.optimizers.AdamW(rate, 1e-2), loss)
    return Study(
        case.network, case.x, case.y, case.contexts, cv=cv, scoring=case.scoring,
        seeds=seeds, epochs=case.epochs, batch_size=case.batch_size,
        labels_per_class=case.labels_per_class,
    )  # fmt: skip


def trial(study: Study, seed: int, path: Path) -> Trial:
    """One seed's predictions, from `path` if they are there already."""
    if not path.exists():
        rows, predictions, rates = study.run(seed)
        with replacing(path) as temporary:
            np.savez(temporary, allow_pickle=False, rows=rows, rates=rates, **predictions)
    with np.load(path) as saved:
        predictions = {m: saved[m] for m in study.methods}
        return Trial(saved["rows"], predictions, tuple(saved["rates"].tolist()))


def gain_from_advice(outcomes: Outcomes) -> float:
    """The mean gain over BN where each context gets the method that the others' scores choose."""
    gains = []
    for k in range(len(outcomes.names)):
        hidden = np.arange(len(outcomes.names)) == k
        others = {m: np.where(hidden, np.nan, scores) for m, scores in outcomes.scores.items()}
        choice = choose(dataclasses.replace(outcomes, scores=others))
        gains.append(outcomes.differences(choice, "bn")[k])
    return float(np.mean(gains))


def table(reports: dict[str, ComparisonReport], advised: dict[str, float]) -> str:
    """Markdown: BN's score, then each method's gain, its noise and the share of contexts harmed."""
    methods = list(dict.fromkeys(r["method"] for report in reports.values() for r in report.rows))
    head = ["Data", *(f"`{m}`" for m in methods), "Advice", "Its gain"]
    lines = [head, ["---"] * len(head)]
    for name, report in reports.items():
        base, *others = report.rows
        form = f".{decimals(report.score_name, base['mean'])}f"
        cells = {
            r["method"]: f"{r['gain']:+{form}} ± {r['noise']:{form}} ({r['harmed']:.0%})"
            for r in others
        }
        gains = [cells.get(method, "refused") for method in methods[1:]]
        advice = [f"`{report.choice}`", f"{advised[name]:+{form}}"]
        lines.append([name, f"{base['mean']:{form}}", *gains, *advice])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    folder = os.environ.get("KERAS_SBN_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--results", type=Path, required=True, help="a folder for finished runs")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(CASES):
        parser.error(f"unknown data sets {sorted(unknown)}; choose from {', '.join(CASES)}")

    reports, advised = {}, {}
    for name in args.names or CASES:
        try:
            study = make_study(CASES[name](args.data), args.seeds)
        except (OSError, ValueError) as error:
            parser.error(f"{name}: {error}")
        trials = [trial(study, s, args.results / f"{name}-{s}.npz") for s in range(args.seeds)]
        reports[name] = study.report(trials)
        advised[name] = gain_from_advice(study.outcomes(trials))
        print(f"{name}\n\n{reports[name]}\n", flush=True)
    print(table(reports, advised))


if __name__ == "__main__":
    main()

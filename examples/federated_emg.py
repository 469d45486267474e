"""FedWon and its baselines on hand gestures, with each subject as a client.

A third of the subjects never train, and each seed leaves out another third. Of each subject's
recordings of a gesture, the first 60% are for training, the next 15% for choosing rates, and the
last 25% for the test. `--data` is a folder with uci_emg.npz or with UCI's unpacked archive.

choosing rates:  federated_emg.py --validate --rate 0.1 0.3 1 3 --out results/emg_rates
the table:       federated_emg.py --seeds 0 1 2
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from support import experiment
from support.results import Run

import keras_sbn
from keras_sbn import datasets, federated, models

STRATEGIES = {
    "fedavg": federated.Strategy("fedavg"),
    "fedavg-gn": federated.Strategy("fedavg-gn"),
    "fedavg-gn1": federated.Strategy("fedavg-gn", groups=1),
    "fedbn": federated.Strategy("fedbn"),
    "fedwon": federated.Strategy("fedwon"),
}
# The best under --validate.
RATES = {"fedavg": 1.0, "fedavg-gn": 0.3, "fedavg-gn1": 0.1, "fedbn": 1.0, "fedwon": 1.0}
BATCH_SIZE = 16
TRAIN, VALIDATION, TEST = range(3)


def load(folder: Path | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The windows, their gestures and their subjects, in recorded order."""
    if folder is not None and (folder / "uci_emg.npz").is_file():
        with np.load(folder / "uci_emg.npz") as file:
            return file["x"], file["y"], file["context"]
    emg = datasets.load_emg_gestures(folder)
    return emg.x, emg.y, emg.context


def split(y: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """Each row's part. Neighbours are alike, so the parts are stretches of time."""
    part = np.empty(len(y), int)
    for s, gesture in set(zip(subject, y, strict=True)):
        rows = np.flatnonzero((subject == s) & (y == gesture))
        part[rows] = np.digitize((np.arange(len(rows)) + 0.5) / len(rows), [0.6, 0.75])
    return part


def train(run: Run, data: tuple[Any, ...], args: argparse.Namespace, rate: float) -> None:
    x, y, subject = data
    part, rng = split(y, subject), np.random.default_rng(run.seed)
    new = np.unique(subject)[run.seed % 3 :: 3]
    trained = np.setdiff1d(subject, new)
    x = (x / x[(part == TRAIN) & np.isin(subject, trained)].std()).astype("float32")
    own = {}
    for s in np.unique(subject):
        rows = rng.permutation(np.flatnonzero((subject == s) & (part == TRAIN)))
        # Whole batches: a last one of a few rows upsets the methods with BN.
        own[s] = rows[: len(rows) // BATCH_SIZE * BATCH_SIZE or None]

    strategy = STRATEGIES[run.method]
    model = models.sensor_cnn(x.shape[1:], int(y.max()) + 1)
    if run.method.startswith("fedavg-gn"):
        # Normalizing each raw window by itself would erase how strongly each muscle works.
        model = keras.Model(model.get_layer("norm_0").output, model.output)
    model = strategy.prepare(model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate), loss)
    clients = {str(s): federated.Client(x[own[s]], y[own[s]]) for s in trained}
    options = {"rounds": args.rounds, "batch_size": BATCH_SIZE, "local_epochs": 2, "seed": run.seed}
    simulation = federated.Simulation(model, clients, strategy, **options)
    cosine = keras.callbacks.LearningRateScheduler(
        lambda done: float(rate * (1 + np.cos(np.pi * done / args.rounds)) / 2)
    )
    try:
        simulation.run(verbose=False, callbacks=[cosine])
        has_diverged = any(record["rejected"] for record in simulation.history)
    except RuntimeError as error:
        if "NaN or inf" not in str(error):
            raise
        has_diverged = True  # which is a result too
    for record in simulation.history:
        run.trace("training loss", record["round"], record["loss"])
    global_weights = model.get_weights()

    def score(name: str, subjects: np.ndarray, weights_for: Any) -> None:
        scored = (part == (VALIDATION if args.validate else TEST)) & np.isin(subject, subjects)
        logits = np.full((scored.sum(), model.output_shape[-1]), np.nan)
        for s in [] if has_diverged else subjects:
            # One model, and all the rows each time, so that it is compiled once.
            model.set_weights(weights_for(s))
            rows = subject[scored] == s
            logits[rows] = model.predict_on_batch(x[scored])[rows]
        run.score(args.rounds, y[scored], logits, context=name)

    def measured(s: int) -> list[np.ndarray]:
        model.set_weights(global_weights)
        try:
            keras_sbn.recalibrate(model, x[own[s]], verbose=0)
        except ValueError as refusal:
            print(f"Subject {s} keeps the global model. {refusal}")
        return model.get_weights()

    score("trained", trained, lambda s: simulation.model_for(str(s)).get_weights())
    if not args.validate:
        score("new", new, lambda s: global_weights)
        if run.method in ("fedavg", "fedbn"):
            score("new, measured", new, measured)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="(default: download UCI's archive)")
    add("--methods", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    add("--seeds", nargs="+", type=int, default=[0], metavar="SEED", help="(default: 0)")
    add("--rounds", type=int, default=30, help="(default: %(default)s)")
    add("--rate", type=float, nargs="+", help="first learning rates (default: each method's best)")
    add("--validate", action="store_true", help="score the training clients' validation rows")
    add("--out", type=Path, default=Path("results/federated_emg"), metavar="DIR")
    args = parser.parse_args(argv)
    if min([args.rounds, *(args.rate or [])]) <= 0 or min(args.seeds) < 0:
        parser.error("--rounds and --rate must be positive, and --seeds not negative")
    data = load(args.data)
    if len(np.unique(data[2])) < 3:
        parser.error("--data must hold at least three subjects, since a third never train")
    trials = [
        experiment.Trial(method, f"lr={rate:g}", partial(train, data=data, args=args, rate=rate))
        for method in args.methods
        for rate in args.rate or [RATES[method]]
    ]
    settings = {"rounds": args.rounds, "validate": args.validate}
    experiment.run_all(args, trials, settings | {"data": experiment.fingerprint(*data)}, "round")


if __name__ == "__main__":
    main()

"""FedWon and its baselines, on clients that each hold images of one domain.

cross-silo:    fedwon.py --dataset digits
cross-device:  fedwon.py --clients 100 --fraction 0.1 0.4 --batch-size 4 --methods fedavg fedwon
small batches: fedwon.py --dataset office --batch-size 32 2 1
label skew:    fedwon.py --dataset cifar10 --clients 10 --alpha 0.1 --methods fedavg fedwon
"""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from support import experiment
from support import fedwon_setup as setup
from support.results import Run

from keras_sbn import datasets, federated, models

METHODS = (
    "standalone", "fedavg", "fedprox", "fedavg-gn", "fedavg-ln",
    "silobn", "fixbn", "fedbn", "fedwon",
)  # fmt: skip


def make_clients(
    data: datasets.Dataset, count: int, alpha: float | None, seed: int
) -> tuple[dict[str, federated.Client], dict[str, np.ndarray]]:
    """`count` clients a domain, and for each an equal share of its domain's test rows."""
    clients, test_rows = {}, {}
    for k, domain in enumerate(data.context_names):
        x, y = data.x_train[data.context_train == k], data.y_train[data.context_train == k]
        for n, rows in enumerate(federated.partition(y, count, alpha=alpha, seed=seed)):
            clients[f"{domain}-{n}"] = federated.Client(x[rows], y[rows])
            test_rows[f"{domain}-{n}"] = np.flatnonzero(data.context_test == k)[n::count]
    return clients, test_rows


def train(
    run: Run,
    data: datasets.Dataset,
    preset: setup.Preset,
    args: argparse.Namespace,
    strategy: federated.Strategy,
    rate: float,
    **options: Any,
) -> None:
    network = models.alexnet if len(preset.filters) == 5 else models.digits_cnn
    with_bn = network(
        data.x_train.shape[1:],
        len(data.class_names),
        momentum=0.9,
        preprocessing=keras.layers.Rescaling(1 / 127.5, offset=-1),
        filters=preset.filters,
        units=preset.units,
        # BN after a dense layer has only the batch's rows to go by. GN and LN need no batch.
        normalize_dense=options["batch_size"] >= 16 or strategy.name in ("fedavg-gn", "fedavg-ln"),
    )
    model = strategy.prepare(with_bn)
    model.compile(
        keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    count = (args.clients or len(data.context_names)) // len(data.context_names)
    clients, test_rows = make_clients(data, count, args.alpha, run.seed)
    simulation = federated.Simulation(
        model, clients, strategy, rounds=preset.rounds, seed=run.seed, **options
    )
    if len(strategy.shared_weights(model)) == len(model.weights):  # one model serves them all
        test_rows = {next(iter(clients)): np.arange(len(data.x_test))}

    logits = np.zeros((len(data.x_test), len(data.class_names)))
    for end in [*range(preset.score_every, preset.rounds, preset.score_every), preset.rounds]:
        try:
            simulation.run(until=end)
            for name, rows in test_rows.items():
                if len(rows):
                    # One model predicts for all, so that it is compiled once.
                    model.set_weights(simulation.model_for(name).get_weights())
                    logits[rows] = model.predict(data.x_test[rows], 250, verbose=0)
        except RuntimeError as error:
            if "no usable update" not in str(error) or "NaN or inf" not in str(error):
                raise
            logits[:] = np.nan  # every client diverged: that is a result too
        if any(record["rejected"] for record in simulation.history):
            logits[:] = np.nan  # some did, and the rest are not the federation that was asked for
        for k, domain in enumerate(data.context_names):
            rows = data.context_test == k
            run.score(end, data.y_test[rows], logits[rows], context=domain)
        run.trace("accuracy, %", end, run.average(end))
    for record in simulation.history:
        run.trace("training loss", record["round"], record["loss"] or np.nan)


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.make_parser(__doc__, METHODS)
    add = parser.add_argument
    add("--dataset", choices=setup.PRESETS, default="digits", help="(default: digits)")
    add("--clients", type=int, metavar="N", help="in all (default: one per domain)")
    add("--fraction", type=float, nargs="+", default=[1.0], help="of the clients, a round")
    add("--batch-size", type=int, nargs="+", default=[32], help="(default: 32)")
    add("--alpha", type=float, help="Dirichlet label skew among a domain's clients")
    add("--rounds", type=int, help="(default: the preset's)")
    add("--rate", type=float, nargs="+", help="learning rates (default: each method's tuned one)")
    add("--clipping", type=float, help="FedWon's, above batch 2; 0 is off (default: the preset's)")
    add("--validate", action="store_true", help="score on held-out training rows, for tuning")
    args = parser.parse_args(argv)
    if min(*args.batch_size, *(args.rate or [1]), 1 if args.rounds is None else args.rounds) <= 0:
        parser.error("--batch-size, --rate and --rounds must be positive")
    if not all(0 < fraction <= 1 for fraction in args.fraction):
        parser.error(f"--fraction must be above 0 and at most 1; received {args.fraction}")
    if (args.clipping or 0) < 0 or (args.alpha is not None and not args.alpha > 0):
        parser.error("--clipping must not be negative, and --alpha must be positive")
    preset = setup.PRESETS[args.dataset][args.preset]
    clipping = setup.CLIPPING[args.preset] if args.clipping is None else args.clipping
    preset = replace(preset, rounds=args.rounds or preset.rounds)
    data = setup.load(args.dataset, args.data, args.layout, preset)
    data = setup.cut(data, preset, args.validate)
    print(data)
    domains = len(data.context_names)
    if args.clients is not None and (args.clients < 1 or args.clients % domains):
        parser.error(f"--clients must be a multiple of the {domains} domains; got {args.clients}")
    if args.alpha is not None and (args.clients or 0) <= domains:
        parser.error(f"--alpha divides each domain, so --clients must be more than {domains}")

    trials = []
    grid = itertools.product(args.batch_size, args.fraction, args.methods)
    for batch_size, fraction, method in grid:
        options: dict[str, Any] = {}
        if method == "fedprox":
            options["mu"] = 0.01 if args.dataset == "digits" else 0.001
        if method == "fedwon":
            options["clipping"] = clipping if clipping and batch_size > 2 else None
        strategy = federated.Strategy(method, **options)
        for rate in args.rate or [setup.default_rate(args.dataset, batch_size, method)]:
            setting = f"B={batch_size} C={fraction:g} lr={rate:g}"
            setting += f" agc={clipping:g}" if options.get("clipping") else ""
            training = partial(
                train, data=data, preset=preset, args=args, strategy=strategy, rate=rate,
                batch_size=batch_size, fraction=fraction,
            )  # fmt: skip
            trials.append(experiment.Trial(method, setting, training))
    settings = experiment.settings_of(preset, data) | {"clients": args.clients, "alpha": args.alpha}
    experiment.run_all(args, trials, settings, unit="round")


if __name__ == "__main__":
    main()

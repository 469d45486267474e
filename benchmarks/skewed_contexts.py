"""What adapting costs where the contexts' class mixes differ: hospitals, and drifting gas sensors.

    python -m benchmarks.skewed_contexts --data DATA

Each context is held out in turn. A network with one hidden layer adapts without labels on a random
half of its rows, and is scored on the other half.
"""

import argparse
import os
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers

from benchmarks import protocol
from benchmarks.protocol import BATCH_SIZE, Data
from keras_sbn import ContextModel

STEPS = 300
COLUMNS = ("BN", "wrapped, adapted", "by context", "by context, adapted")


def load(path: Path) -> Data:
    if path.suffix == ".csv":
        table = pd.read_csv(path).drop(columns="num").replace({"chol": {0: np.nan}})
        context, y = pd.factorize(table.pop("site"), sort=True)[0], table.pop("disease").to_numpy()
        x = table.fillna(table.median()).to_numpy()
    else:
        with np.load(path) as file:
            x, y, context = file["x"].astype("float64"), file["y"], file["context"]
    return Data(((x - x.mean(0)) / x.std(0)).astype("float32"), y, context, 0 * y, context)


def scores(data: Data, held_out: int, seed: int) -> list[float]:
    """The accuracies of `COLUMNS` on one context."""
    train, own = data.where(data.context != held_out), data.where(data.context == held_out)
    given, rest = map(
        own.where, np.array_split(np.random.default_rng(seed).permutation(len(own.y)), 2)
    )
    keras.utils.set_random_seed(seed)
    hidden = layers.Dense(64), layers.BatchNormalization(momentum=0.9), layers.ReLU()
    network = keras.Sequential(
        [keras.Input(data.x.shape[1:]), *hidden, layers.Dense(int(data.y.max()) + 1)]
    )
    names = np.unique(train.context)
    options = {"batch_size": BATCH_SIZE, "epochs": protocol.epochs(train, STEPS), "verbose": 0}
    by_context = protocol.compiled(ContextModel(network, names), train, STEPS)
    by_context.fit(train.x, train.y, context=train.context, **options)
    protocol.compiled(network, train, STEPS).fit(train.x, train.y, **options)
    wrapped = ContextModel(network, names)
    wrapped.set_reference(train.x, train.y, train.context)
    found = []
    for model in wrapped, by_context:
        model.adapt(given.x, "new")
        for context in None, "new":
            logits = model.predict(rest.x, batch_size=len(rest.y), context=context, verbose=0)
            found.append(100 * float(np.mean(logits.argmax(axis=1) == rest.y)))
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", default=["heart_disease.csv", "gas_drift.npz"])
    folder = os.environ.get("KERAS_SBN_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args(argv)
    for name in args.files:
        data = load(args.data / name)
        contexts = np.unique(data.context).tolist()
        table = np.array([[scores(data, k, seed) for k in contexts] for seed in range(args.seeds)])
        print(name)
        for column, found in zip(COLUMNS, np.moveaxis(table, 2, 0), strict=True):
            print(f"  {column:<22}{found.mean():6.1f} ± {found.mean(axis=1).std():.1f}")
        costs = (table[..., 0::2] - table[..., 1::2]).max(axis=(0, 1))
        print(f"  The greatest cost of adapting, wrapped and by context: {costs.round(1)}")


if __name__ == "__main__":
    main()

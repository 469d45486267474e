"""What calibrated contexts lose when their model is trained further.

    python -m benchmarks.retraining DATA/uci_emg.npz

On each fold of `protocol`, the held-out contexts are calibrated on 20 labels of each class. Then
the model trains for 15 more epochs, on a new schedule that starts at the full learning rate.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_sbn
from benchmarks import protocol
from benchmarks.protocol import BATCH_SIZE, FOLDS, Data

LABELS, MORE_EPOCHS = 20, 15
STAGES = ["pooled", "calibrated", "then pooled", "then carried over", "then calibrated again"]


def fold_scores(data: Data, fold: int, seed: int) -> np.ndarray:
    """The accuracy of each held-out context at each stage."""
    keras.utils.set_random_seed(seed)
    train, held_out = protocol.split(data, fold)
    users = list(protocol.new_contexts(held_out))
    network = keras_sbn.models.sensor_cnn(data.x.shape[1:], int(data.y.max()) + 1)
    model = keras_sbn.ContextModel(network, np.unique(train.context))

    def fit(steps: int) -> None:
        protocol.compiled(model, train, steps)
        epochs = protocol.epochs(train, steps)
        model.fit(train.x, train.y, BATCH_SIZE, epochs, verbose=0, context=train.context)

    def scores(is_pooled: bool) -> list[float]:
        found = []
        for name, _, later in users:
            logits = model.predict(later.x, 512, verbose=0, context=None if is_pooled else name)
            found.append(float(np.mean(logits.argmax(axis=1) == later.y)))
        return found

    def calibrated() -> list[float]:
        for name, first, _ in users:
            rows = protocol.labelled(first, LABELS)
            model.adapt(rows.x, name, rows.y)
        return scores(is_pooled=False)

    fit(protocol.STEPS)
    before = [scores(is_pooled=True), calibrated()]
    fit(MORE_EPOCHS * len(train.y) // BATCH_SIZE)
    return np.array([*before, scores(is_pooled=True), scores(is_pooled=False), calibrated()]).T


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=Path, help="an .npz file of signals")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    data, folds = protocol.load(args.path), []
    for fold in range(FOLDS):
        folds.append(fold_scores(data, fold, args.seed))
        print(f"Fold {fold}:", *(f"{x:.1%}" for x in folds[-1].mean(axis=0)), flush=True)
    for stage, values in zip(STAGES, np.concatenate(folds).T, strict=True):
        print(f"{stage}: {values.mean():.1%} over {len(values)} contexts")


if __name__ == "__main__":
    main()

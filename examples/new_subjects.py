"""Trains on some subjects' hand gestures, and adapts to the others with few labels or none.

Every third subject is held out in turn, gives rows of its first session, and is scored on its
second. LDA, and pyRiemann if it is installed, get the same rows. Without --data, UCI's "EMG data
for gestures" is downloaded.
"""

import argparse
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

import keras_sbn
from keras_sbn.extras import import_extra

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks import peers, protocol
from benchmarks.protocol import BATCH_SIZE, Data

OURS = "ContextModel"
# Each subject's accuracy, by method and by the labels of each class.
Scores = dict[str, dict[int, list[float]]]


def load(path: Path | None) -> Data:
    if path is not None and path.suffix == ".npz":
        return protocol.load(path)
    emg = keras_sbn.datasets.load_emg_gestures(path)
    x = (emg.x - emg.x.mean(axis=(0, 1))) / emg.x.std(axis=(0, 1))
    return Data(x.astype("float32"), emg.y, emg.context, emg.session, owner=emg.context)


def train(data: Data, steps: int) -> keras_sbn.ContextModel:
    network = keras_sbn.models.band_power_net(data.x.shape[1:], int(data.y.max()) + 1)
    model = keras_sbn.ContextModel(network, contexts=np.unique(data.context))
    epochs = protocol.epochs(data, steps)
    rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * -(-len(data.y) // BATCH_SIZE))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(rate, weight_decay=1e-2), loss)
    model.fit(data.x, data.y, context=data.context, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    return model


def measure(data: Data, steps: int) -> Scores:
    scores: Scores = defaultdict(lambda: defaultdict(list))
    rivals = [name for name in peers.PEERS if name != "pyRiemann" or find_spec("pyriemann")]
    for fold in range(protocol.FOLDS):
        known, held_out = protocol.split(data, fold)
        model = train(known, steps)
        for subject, first, later in protocol.new_contexts(held_out):
            for count in peers.COUNTS:
                x, y = peers.given(first, count)  # y is None for a count of 0.
                model.adapt(x, context=subject, y=y)
                logits = model.predict(later.x, context=subject, batch_size=BATCH_SIZE, verbose=0)
                scores[OURS][count].append(100 * np.mean(logits.argmax(axis=1) == later.y))
        for name, by_count in peers.scores(known, held_out, peers.COUNTS, rivals).items():
            for count, by_subject in by_count.items():
                scores[name][count] += by_subject.values()
    return scores


def plot(scores: Scores, path: Path) -> None:
    figure = import_extra("matplotlib.figure", "plot").Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, by_count), marker in zip(scores.items(), "os^D", strict=False):
        places = [peers.COUNTS.index(count) for count in by_count]
        means = [np.mean(accuracies) for accuracies in by_count.values()]
        axes.plot(places, means, marker=marker, label=name, linewidth=3 if name == OURS else 1.2)
    axes.set_xticks(range(len(peers.COUNTS)), [n or "none (one session)" for n in peers.COUNTS])
    axes.set(xlabel="Labelled windows of each class", ylabel="Accuracy on new subjects, %")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the archive, its folder, or an .npz of windows")
    parser.add_argument("--picture", type=Path, default="new_subjects.png", help="%(default)s")
    parser.add_argument("--steps", type=int, default=protocol.STEPS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.seed < 0:
        parser.error(f"need --steps >= 1 and --seed >= 0, got {args.steps} and {args.seed}")
    if not args.picture.parent.is_dir():
        parser.error(f"--picture must be in a folder that exists, got {args.picture}")
    try:
        import_extra("matplotlib.figure", "plot")
        data = load(args.data)
    except (ImportError, KeyError, OSError, ValueError) as error:
        parser.error(str(error))
    if len(np.unique(data.owner)) < protocol.FOLDS or not any(protocol.new_contexts(data)):
        parser.error(f"need {protocol.FOLDS} subjects, some with two sessions")

    keras.utils.set_random_seed(args.seed)
    scores = measure(data, args.steps)
    print(peers.table(scores))
    plot(scores, args.picture)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()

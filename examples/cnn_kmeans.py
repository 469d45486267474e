"""Trains a small CNN on CIFAR-10, with k-means clusters as contexts.

It repeats an experiment of Supervised Batch Normalization (https://arxiv.org/abs/2405.17027).

`sbn` is trained once for each K. It also yields `sbn-unknown`: the same weights, scored
without the clusters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
from support import experiment
from support.results import Run

from keras_sbn import KMeansAssignment, KMeansContexts, datasets, models
from keras_sbn.runtime.shuffling import ShuffledBatches

METHODS = ("bn", "sbn", "sbn-unknown", "ln", "in", "gn", "mn", "moden", "ws")


@dataclass(frozen=True)
class Preset:
    image_size: int = 72
    filters: tuple[int, ...] = (64, 128, 128, 256)
    epochs: int = 100
    score_every: int = 25
    batch_size: int = 256
    momentum: float = 0.99
    cosine_decay: bool = False
    max_train: int | None = None
    max_test: int | None = None


PRESETS = {
    "paper": Preset(),
    "cpu": Preset(
        image_size=24, filters=(16, 32, 32, 64), epochs=10, score_every=5, batch_size=100,
        momentum=0.9, cosine_decay=True, max_train=6000, max_test=2000,
    ),
    "smoke": Preset(
        image_size=8, filters=(4, 8), epochs=2, score_every=1, batch_size=64,
        momentum=0.5, cosine_decay=True, max_train=128, max_test=64,
    ),
}  # fmt: skip


def train(run: Run, data: datasets.Dataset, preset: Preset) -> None:
    pixels = data.x_train.reshape(-1, data.x_train.shape[-1])
    preprocessing = keras.Sequential(
        [
            keras.layers.Normalization(mean=pixels.mean(0), variance=pixels.var(0)),
            keras.layers.Resizing(preset.image_size, preset.image_size),
            keras.layers.RandomFlip("horizontal"),
            keras.layers.RandomRotation(0.02),
            keras.layers.RandomZoom(0.2, 0.2),
        ]
    )
    # The assignment sees the images before augmentation, so an image keeps its cluster.
    assignment = KMeansAssignment(int(run.setting)) if run.method == "sbn" else None
    model = models.cifar_cnn(
        data.x_train.shape[1:],
        len(data.class_names),
        normalization=run.method,
        assignment=assignment,
        momentum=preset.momentum,
        preprocessing=preprocessing,
        filters=preset.filters,
    )
    rate = 1e-3
    if preset.cosine_decay:  # the same mean rate, but a short run ends on settled weights
        steps = preset.epochs * -(-len(data.x_train) // preset.batch_size)
        rate = keras.optimizers.schedules.CosineDecay(2 * rate, steps)
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    callbacks = []
    if assignment is not None:
        callbacks.append(KMeansContexts(data.x_train, seed=run.seed))
        # The same layers, with the context as an input in place of the assignment.
        by_hand = keras.Model([model.input, assignment.output], model.output)
        unknown = np.full(len(data.x_test), -1, "int32")

    batches = ShuffledBatches((data.x_train, data.y_train), preset.batch_size, run.seed)
    for start in range(0, preset.epochs, preset.score_every):
        end = min(start + preset.score_every, preset.epochs)
        history = model.fit(
            batches,
            shuffle=False,
            initial_epoch=start,
            epochs=end,
            callbacks=callbacks,
            verbose=2,
        )
        for epoch, accuracy in enumerate(history.history["accuracy"], start=start + 1):
            run.trace("training error, %", epoch, 100 - 100 * accuracy)
        logits = model.predict(data.x_test, preset.batch_size, verbose=0)
        run.trace("test error, %", end, 100 - run.score(end, data.y_test, logits))
        if assignment is not None:
            logits = by_hand.predict([data.x_test, unknown], preset.batch_size, verbose=0)
            run.score(end, data.y_test, logits, method="sbn-unknown")


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.make_parser(__doc__, METHODS, default=("bn", "sbn"))
    parser.add_argument(
        "--contexts",
        nargs="+",
        type=int,
        default=[2, 4, 6, 8],
        metavar="K",
        help="the numbers of clusters for sbn (default: 2 4 6 8)",
    )
    args = parser.parse_args(argv)
    if min(args.contexts) < 1:
        parser.error(f"--contexts must be positive; received {args.contexts}")
    preset = PRESETS[args.preset]
    data = experiment.load(
        "cifar10",
        args.data,
        image_size=32,
        max_train=preset.max_train,
        max_test=preset.max_test,
        layout=args.layout,
    )
    print(data)
    trials = [
        experiment.Trial(method, setting, partial(train, data=data, preset=preset))
        for method in experiment.methods_to_train(args.methods)
        for setting in (args.contexts if method == "sbn" else [""])
    ]
    experiment.run_all(args, trials, experiment.settings_of(preset, data))


if __name__ == "__main__":
    main()

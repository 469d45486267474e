"""Trains a vision transformer on CIFAR-100, with its superclasses as contexts.

It repeats an experiment of Supervised Batch Normalization (https://arxiv.org/abs/2405.17027).

`sbn` is told each test image's superclass, which leaves 5 of the 100 classes to choose from.
Two controls show what that is worth: `bn+mask` is the `bn` model with its logits restricted to
the true superclass, and `sbn-unknown` is the `sbn` model without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from support import experiment
from support.results import Run

from keras_sbn import datasets, models
from keras_sbn.runtime.shuffling import ShuffledBatches

METHODS = ("bn", "bn+mask", "sbn", "sbn-unknown", "ln", "in", "gn", "mn", "moden", "ws")


@dataclass(frozen=True)
class Preset:
    image_size: int = 72
    network: dict[str, Any] = field(default_factory=dict)  # departures from `models.vit`
    epochs: int = 100
    patience: int = 10
    batch_size: int = 256
    cosine_decay: bool = False
    max_train: int | None = None
    max_test: int | None = None


PRESETS = {
    "paper": Preset(),
    "cpu": Preset(
        image_size=32, epochs=16, batch_size=250, cosine_decay=True,
        max_train=10000, max_test=2000,
        network=dict(
            patch_size=8, depth=3, key_dim=16, head_units=(512, 256), head_dropout=0.2, momentum=0.9
        ),
    ),
    "smoke": Preset(
        image_size=8, epochs=2, batch_size=100, cosine_decay=True,
        max_train=222, max_test=100,
        network=dict(patch_size=4, width=8, depth=1, key_dim=2, head_units=(), momentum=0.5),
    ),
}  # fmt: skip


def train(run: Run, data: datasets.Dataset, preset: Preset) -> None:
    # Every method and seed validates on the same tenth of the training rows.
    order = np.random.default_rng(0).permutation(len(data.x_train))
    held_out, kept = np.split(order, [max(1, len(order) // 10)])
    counts = np.zeros((len(data.context_names), len(data.class_names)))
    np.add.at(counts, (data.context_train[kept], data.y_train[kept]), 1)

    pixels = data.x_train[kept].reshape(-1, data.x_train.shape[-1])
    preprocessing = keras.Sequential(
        [
            keras.layers.Normalization(mean=pixels.mean(0), variance=pixels.var(0)),
            keras.layers.Resizing(preset.image_size, preset.image_size),
            keras.layers.RandomFlip("horizontal"),
            keras.layers.RandomRotation(0.02),
            keras.layers.RandomZoom(0.2, 0.2),
        ]
    )
    is_sbn = run.method == "sbn"
    model = models.vit(
        data.x_train.shape[1:],
        len(data.class_names),
        normalization=run.method,
        num_contexts=int(run.setting) if run.setting else None,
        normalization_args={"priors": counts.sum(1).clip(min=1)} if is_sbn else None,
        preprocessing=preprocessing,
        **preset.network,
    )
    rate = 1e-3
    if preset.cosine_decay:  # the same mean rate, but a short run ends on settled weights
        steps = preset.epochs * -(-len(kept) // preset.batch_size)
        rate = keras.optimizers.schedules.CosineDecay(2 * rate, steps)
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    def inputs(images: np.ndarray, context: np.ndarray) -> Any:
        return [images, context] if is_sbn else images

    def rows(chosen: np.ndarray) -> tuple[Any, np.ndarray]:
        return inputs(data.x_train[chosen], data.context_train[chosen]), data.y_train[chosen]

    stopping = keras.callbacks.EarlyStopping(
        "val_accuracy", patience=preset.patience, restore_best_weights=True
    )
    history = model.fit(
        ShuffledBatches(rows(kept), preset.batch_size, run.seed),
        shuffle=False,
        validation_data=rows(held_out),
        validation_batch_size=preset.batch_size,
        epochs=preset.epochs,
        callbacks=[stopping],
        verbose=2,
    )
    for curve, metric in (("training", "accuracy"), ("validation", "val_accuracy")):
        for epoch, accuracy in enumerate(history.history[metric], start=1):
            run.trace(f"{curve} error, %", epoch, 100 - 100 * accuracy)

    epoch = stopping.best_epoch + 1
    logits = model.predict(inputs(data.x_test, data.context_test), preset.batch_size, verbose=0)
    run.score(epoch, data.y_test, logits)
    if run.method == "bn":
        masked = np.where(counts[data.context_test] > 0, logits, -np.inf)
        run.score(epoch, data.y_test, masked, method="bn+mask")
    if is_sbn:
        unknown = np.full_like(data.context_test, -1)
        logits = model.predict([data.x_test, unknown], preset.batch_size, verbose=0)
        run.score(epoch, data.y_test, logits, method="sbn-unknown")


def main(argv: Sequence[str] | None = None) -> None:
    args = experiment.make_parser(__doc__, METHODS).parse_args(argv)
    preset = PRESETS[args.preset]
    data = experiment.load(
        "cifar100",
        args.data,
        image_size=32,
        max_train=preset.max_train,
        max_test=preset.max_test,
        layout=args.layout,
    )
    print(data)
    groups = {"sbn": len(data.context_names), "mn": 5, "moden": 3}
    trials = [
        experiment.Trial(method, groups.get(method, ""), partial(train, data=data, preset=preset))
        for method in experiment.methods_to_train(args.methods)
    ]
    experiment.run_all(args, trials, experiment.settings_of(preset, data, contexts=True))


if __name__ == "__main__":
    main()

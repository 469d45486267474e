"""Saves the classes that `write` leaves out: `python -m tests.saved.write_training FOLDER`."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_sbn
from tests.layers.sbn.cases import normal
from tests.saved.write import record

IMAGES = normal((6, 8, 8, 3))
SIGNALS = IMAGES[:, 0]
LABELS = np.arange(6) % 3


def adamatch():
    images, context = keras.Input((8, 8, 3)), keras.Input((), dtype="int32")
    x = keras_sbn.SupervisedBatchNormalization(2, momentum=0.5)([images, context])
    classifier = keras.Model([images, context], layers.Dense(3)(layers.GlobalMaxPooling2D()(x)))
    weak, strong = keras_sbn.RandomShift(2, seed=1), keras_sbn.StrongAugmentation(blur=0.25, seed=2)
    model = keras_sbn.AdaMatch(classifier, 4, weak=weak, strong=strong, threshold=0.8, seed=0)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    model.fit(keras_sbn.DomainBatches(IMAGES, LABELS, IMAGES + 1, batch_size=2), verbose=0)
    return model


def adamatch_on_signals():
    classifier = keras.Sequential(
        [keras.Input((8, 3)), layers.GlobalMaxPooling1D(), layers.Dense(3)]
    )
    model = keras_sbn.AdaMatch(classifier, 4, seed=0)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    model.fit(keras_sbn.DomainBatches(SIGNALS, LABELS, SIGNALS + 1, batch_size=2), verbose=0)
    return model


def clipped_vit():
    sizes = {"patch_size": 4, "width": 2, "depth": 1, "num_heads": 1, "key_dim": 2}
    model = keras_sbn.models.vit((8, 8, 3), 3, **sizes, head_units=())
    optimizer = keras_sbn.AdaptiveGradientClipping(
        keras.optimizers.SGD(0.1, momentum=0.9), threshold=0.05, exclude=[model.layers[-1]]
    )
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(IMAGES, LABELS, epochs=2, verbose=0)
    return model


if __name__ == "__main__":
    for build in (adamatch, clipped_vit):
        record(build(), IMAGES, Path(sys.argv[1]) / f"format_1_{build.__name__}")
    record(adamatch_on_signals(), SIGNALS, Path(sys.argv[1]) / "format_1_adamatch_on_signals")

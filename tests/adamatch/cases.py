"""Small classifiers of rows, and AdaMatch's loss for them in float64 NumPy."""

import keras
import numpy as np
from keras import layers
from scipy.special import log_softmax, softmax

from keras_sbn import AdaMatch, SupervisedBatchNormalization

FEATURES, CLASSES = 4, 3


@keras.saving.register_keras_serializable(package="tests")
def weak(x):
    return x + 0.25


@keras.saving.register_keras_serializable(package="tests")
def strong(x):
    return 0.7 * x - 0.5 * x * x


def classifier(norm="bn", activation=None, dropout=0.0, contexts=2):
    """A norm and a dense layer, so that NumPy can follow."""
    inputs = x = keras.Input((FEATURES,), name="x")
    if norm == "sbn":
        inputs = [x, keras.Input((), dtype="int32", name="context")]
        options = {"prior_scaling": False, "momentum": 0.5, "name": "norm"}
        x = SupervisedBatchNormalization(contexts, **options)(inputs)
    elif norm == "bn":
        x = layers.BatchNormalization(momentum=0.5, name="norm")(x)
    x = layers.Dropout(dropout)(x) if dropout else x
    start = keras.initializers.Constant(np.random.default_rng(2).normal(size=(FEATURES, CLASSES)))
    dense = layers.Dense(CLASSES, activation, kernel_initializer=start, name="dense")
    return keras.Model(inputs, dense(x))


def trainer(model, steps=10, rate=0.1, compile_args=None, **options):
    made = AdaMatch(model, steps, **{"weak": weak, "strong": strong, "seed": 0, **options})
    optimizer = keras.optimizers.SGD(rate, momentum=0.9)
    made.compile(optimizer, **{"metrics": ["accuracy"], **(compile_args or {})})
    return made


def domains(source=12, target=20):
    """Source rows, their classes, and target rows at another place and scale."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(source + target, FEATURES)).astype("float32")
    return rows[:source], np.arange(source) % CLASSES, 0.5 * rows[source:] + 1


def logits(x, groups, kernel):
    """The classifier in training, with batch statistics within each group of rows."""
    x = x.astype("float64")
    for group in np.unique(groups):
        rows = x[groups == group]
        x[groups == group] = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-3)
    return x @ kernel


def cross_entropy(scores, labels):
    return -log_softmax(scores, axis=1)[np.arange(len(labels)), labels]


def reference_step(kernel, xs, ys, xt, *, apart, share, progress, means, momentum=0.98):
    """The loss, the share kept and the new running means, after Berthelot et al., section 3."""
    source, target = (np.concatenate([weak(x), strong(x)]) for x in (xs, xt))
    groups = np.repeat([0, int(apart)], [len(source), len(target)])
    joint, target = np.split(
        logits(np.concatenate([source, target]), groups, kernel), [len(source)]
    )
    source = (1 - share) * joint + share * logits(source, np.zeros(len(source)), kernel)
    source_loss = cross_entropy(source, np.tile(ys, 2)).mean()

    source, guesses = softmax(source[: len(xs)], axis=1), softmax(target[: len(xt)], axis=1)
    means = [
        momentum * m + (1 - momentum) * p.mean(0)
        for m, p in zip(means, (source, guesses), strict=True)
    ]
    guesses = guesses * means[0] / means[1]
    guesses /= guesses.sum(1, keepdims=True)
    kept = guesses.max(1) >= 0.9 * source.max(1).mean()
    target_loss = (kept * cross_entropy(target[len(xt) :], guesses.argmax(1))).mean()
    ramp = 0.5 - np.cos(min(np.pi, 2 * np.pi * progress)) / 2
    return source_loss + ramp * target_loss, kept.mean(), means

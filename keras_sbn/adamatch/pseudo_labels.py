"""The maths of AdaMatch (Berthelot et al.), as pure functions."""

import math

import keras
from keras import ops

from keras_sbn.ops import Tensor


@keras.saving.register_keras_serializable(package="keras_sbn")
def cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The default loss of the labelled rows. Their labels are integers or one-hot."""
    if len(labels.shape) == 2 and labels.shape[1] != 1:
        return keras.losses.categorical_crossentropy(labels, logits, from_logits=True)
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def align(target: Tensor, source_mean: Tensor, target_mean: Tensor) -> Tensor:
    """Distribution alignment: reweights each class by how much less the target predicts it."""
    scaled = target * (1e-6 + source_mean) / (1e-6 + target_mean)
    return scaled / ops.sum(scaled, axis=1, keepdims=True)


def confident(target: Tensor, source: Tensor, threshold: float) -> Tensor:
    """1 for the target rows at least `threshold` times as sure as the mean source row, else 0."""
    bar = threshold * ops.mean(ops.max(source, axis=1))
    return ops.cast(ops.max(target, axis=1) >= bar, "float32")


def ramp(progress: Tensor) -> Tensor:
    """Half a cosine from 0 to 1 over the first half of the run, then 1."""
    return 0.5 - 0.5 * ops.cos(2 * math.pi * ops.minimum(progress, 0.5))


def averaging_rate(step: Tensor, momentum: float) -> Tensor:
    """`1 - momentum`, and more early on, so that a short run forgets its first weights too."""
    return ops.maximum(1 - momentum, 9 / (step + 9))

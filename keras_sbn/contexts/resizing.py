"""Adds, drops and reorders the contexts of layers, in place."""

from collections.abc import Iterable, Sequence

import keras
import numpy as np

from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.runtime.internals import reshape_variable


def tables(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of `layer` that have a row for each context: all, unless it is an SBN layer."""
    if not isinstance(layer, SupervisedBatchNormalization):
        return layer.weights
    affine = [layer.gamma, layer.beta] if layer.per_context_affine else []
    state = [layer.moving_mean, layer.moving_variance, layer.priors, layer.samples_seen]
    return [weight for weight in affine + state if weight is not None]


def resize(layers: Iterable[keras.Layer], rows: Sequence[int | None]) -> None:
    """Makes context `rows[k]` the new context k. None is an unseen one.

    An SBN layer gives that the mean of the old ones, and any other layer zeros. Old contexts
    predict as before, so the priors need not sum to 1 afterwards. A model that holds the layers
    must be compiled again.
    """
    for layer in layers:
        picks = [layer.num_contexts if row is None else row for row in rows]
        for weight in tables(layer):
            old = weight.numpy()
            added = old.mean(axis=0, keepdims=True)
            if not isinstance(layer, SupervisedBatchNormalization):
                added = 0 * added
            elif weight is layer.samples_seen:
                # While none is seen, all use their initial statistics; a new one must not end that.
                old, added = old if old.any() or None not in rows else old + 1, 0 * added
            reshape_variable(weight, np.concatenate([old, added])[picks])
        layer.num_contexts = len(rows)
        if (given := getattr(layer, "given_priors", None)) is not None:
            given = np.append(given, given.mean())[picks]
            layer.given_priors = given / given.sum()

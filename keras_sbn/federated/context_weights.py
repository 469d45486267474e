"""The weights of SBN layers that have one row per context, and the rows that a client gave each."""

import numpy as np

from keras_sbn.federated.weights import Arrays, Weights
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization


def counter_keys(weights: Weights, keys: list[str]) -> dict[str, str]:
    """For each of `keys` that has a row per context, the key of its layer's `samples_seen`."""
    key_of = {id(variable): key for key, variable in weights.variables.items()}
    counters: dict[str, str] = {}
    for layer in dict.fromkeys(weights.layers.values()):
        if isinstance(layer, SupervisedBatchNormalization):
            tables = [layer.moving_mean, layer.moving_variance, layer.samples_seen]
            tables += [layer.gamma, layer.beta] if layer.per_context_affine else []
            counter = key_of[id(layer.samples_seen)]
            counters |= {key_of[id(table)]: counter for table in tables if table is not None}
    return {key: counters[key] for key in keys if key in counters}


def rows_added(counters: dict[str, str], before: Arrays, after: Arrays) -> Arrays:
    """How far each `samples_seen` has grown."""
    return {
        key: np.maximum(after[key].astype("float64") - before[key], 0)
        for key in dict.fromkeys(counters.values())
    }

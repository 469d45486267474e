"""Starts a site that did not train, under a strategy whose norms stay on the clients.

It takes the mean of the clients' gamma and beta, and measures its own statistics.
"""

import warnings
from typing import Any

import keras

from keras_sbn.federated.aggregation import Average, Update
from keras_sbn.federated.context_weights import counter_keys, rows_added
from keras_sbn.federated.strategy import Strategy, shared_keys
from keras_sbn.federated.weights import Arrays, Weights
from keras_sbn.graph.finding import describe
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.statistics.recalibration import Recalibration
from keras_sbn.statistics.source import Source

_MEASURABLE = (keras.layers.BatchNormalization, SupervisedBatchNormalization)


def start_site(
    model: keras.Model,
    weights: Weights,
    strategy: Strategy,
    server: Arrays,
    local: dict[str, Arrays],
    x: Any,
) -> None:
    """Sets `model` from the `server`'s weights, the clients' `local` ones and the site's inputs.

    If that fails, the model is as it was.
    """
    if strategy.name == "standalone":
        raise ValueError("Under 'standalone' nothing is shared, so a new site has no model to get.")
    shared = set(shared_keys(strategy, weights))
    keys = [key for key in weights.variables if key not in shared]
    if not keys:
        weights.write(server)
        return
    source = Source("x", x)
    owners = [x for x in dict.fromkeys(weights.layers[key] for key in keys) if x.trainable]
    measured = [layer for layer in owners if isinstance(layer, _MEASURABLE)]
    if not local and any(weights.variables[key].trainable for key in keys):
        warnings.warn(
            "No client's gamma and beta are at hand, as a Flower site keeps its own, so the new "
            "site starts from their initial values. 'silobn' shares them.",
            stacklevel=3,
        )
    if others := [layer for layer in owners if layer not in measured]:
        warnings.warn(
            "These layers cannot be measured on the new site, and get the "
            f"{'averaged' if local else 'initial'} statistics: "
            f"{', '.join(map(describe, others))}.",
            stacklevel=3,
        )
    before = weights.read()
    try:
        weights.write(server | _mean(weights, {key: server[key] for key in keys}, local))
        Recalibration(model, measured, source).run(verbose=0)
    except BaseException:
        weights.write(before)
        raise


def _mean(weights: Weights, initial: Arrays, local: dict[str, Arrays]) -> Arrays:
    """The clients' local weights, each client counting once, and each context by its rows."""
    if not local:
        return initial
    counters = counter_keys(weights, list(initial))
    average = Average(initial, counters)
    for name, state in local.items():
        own = {key: state[key] for key in initial}
        if fault := average.add(Update(own, 1, None, rows_added(counters, initial, own))):
            raise ValueError(f"The local weights of client '{name}' cannot be used: {fault}.")
    return average.weights()

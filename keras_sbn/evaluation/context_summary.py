"""How far apart the contexts of each SBN layer lie, as tables of layers by contexts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_sbn.contexts.table import table_of
from keras_sbn.graph.finding import describe, sublayers
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization

SBN = SupervisedBatchNormalization


class ContextSummary(NamedTuple):
    """Tables are `(layers, contexts)`, and NaN where a layer has fewer contexts."""

    layers: list[str]
    rows: np.ndarray
    distance: np.ndarray  # Also NaN where a context is unseen or its statistics are not finite.
    overall: np.ndarray  # (layers,)

    def only(self, columns: Sequence[int]) -> "ContextSummary":
        return self._replace(rows=self.rows[:, columns], distance=self.distance[:, columns])


def summarize_contexts(model: keras.Model) -> ContextSummary:
    """Reads the weights of every SBN layer in `model`, at any depth.

    Of a `ContextModel` it gives the named contexts, in the order of their names.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"Argument `model` must be a Keras model. Received: model={model!r}")
    is_named = table_of(model) is not None
    network = model.network if is_named else model
    found = list(_named_layers(network, "", {id(network)}))
    if not found:
        raise ValueError(
            "Argument `model` must hold a SupervisedBatchNormalization layer, but "
            f"{describe(model)} has none. `convert` adds them."
        )
    found = [(name, layer) for name, layer in found if layer.built]
    if not found:
        raise ValueError(f"Argument `model` must be built, but {describe(model)} is not.")

    ids = (
        model.encode(model.contexts)
        if is_named
        else np.arange(max(x.num_contexts for _, x in found))
    )
    shape = len(found), len(ids)
    rows, distance, overall = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(len(found))
    for i, (_, layer) in enumerate(found):
        own = ids[ids < layer.num_contexts]
        cells = i, slice(len(own))
        rows[cells] = layer.samples_seen.numpy()[own]
        distance[cells], overall[i] = _distances(layer, own)
    return ContextSummary([name for name, _ in found], rows, distance, overall)


def _named_layers(parent: keras.Layer, prefix: str, seen: set[int]) -> Iterator[tuple[str, SBN]]:
    for layer in parent.layers if isinstance(parent, keras.Model) else sublayers(parent):
        if id(layer) not in seen:
            seen.add(id(layer))
            if isinstance(layer, SBN):
                yield prefix + layer.name, layer
            else:
                yield from _named_layers(layer, f"{prefix}{layer.name}/", seen)


def _distances(layer: SBN, ids: np.ndarray) -> tuple[np.ndarray, float]:
    """How far standardized values would move under pooled statistics: by context, and overall."""
    mean, variance, rows = (
        np.asarray(weight.numpy(), "float64")[ids]
        for weight in (layer.moving_mean, layer.moving_variance, layer.samples_seen)
    )
    distance = np.full(len(ids), np.nan)
    usable = (rows > 0) & np.isfinite(mean).all(axis=1) & np.isfinite(variance).all(axis=1)
    if not usable.any():
        return distance, np.nan
    shares = rows[usable] / rows[usable].sum()
    variance = variance[usable] + layer.epsilon
    offset = mean[usable] - shares @ mean[usable]
    pooled = shares @ (variance + offset**2)
    gap = offset**2 + (np.sqrt(variance) - np.sqrt(pooled)) ** 2
    # A channel can be constant, and epsilon 0.
    squares = np.divide(gap, pooled, out=np.zeros_like(gap), where=pooled > 0).mean(axis=1)
    distance[usable] = np.sqrt(squares)
    return distance, float(np.sqrt(shares @ squares))

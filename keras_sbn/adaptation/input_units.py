"""Gives the input norms the mean and the deviation of the training data."""

import functools

import keras
import numpy as np
from keras import tree

from keras_sbn.contexts.table import Table
from keras_sbn.graph.inlining import inline, origin
from keras_sbn.graph.steps import Graph, Step
from keras_sbn.layers.input_normalization import InputNormalization
from keras_sbn.runtime import processes
from keras_sbn.statistics.rows import Reader


def set_input_units(table: Table, read: Reader) -> None:
    """Acts once for each norm, on the first training data that it meets. No prediction changes.

    Without it, training would feed standardized values to a network that may know only raw ones.
    """
    if all(x.has_units for x in table.contexts.layers if isinstance(x, InputNormalization)):
        return
    graph = inline(table.network)
    for step in graph.steps:
        if isinstance(norm := step.operation, InputNormalization) and not norm.has_units:
            sums = processes.gather(functools.partial(_sums, table, graph, step, read))
            count, total, squares = np.sum(sums, axis=0)
            if count.all():
                mean = total / count
                norm.set_units(mean, (squares / count - mean**2).clip(min=0))


def _sums(table: Table, graph: Graph, step: Step, read: Reader) -> np.ndarray:
    """By channel, for the finite values that `step` normalizes: their number, sum and squares."""
    norm, x, padding = step.operation, step.inputs[0], np.nan
    for before in graph.steps:
        if before.outputs[0] is x and isinstance(before.operation, keras.layers.Masking):
            x, padding = before.inputs[0], before.operation.mask_value
    place = [y is origin(graph, x) for y in tree.flatten(graph.inputs)].index(True)
    rank = tree.flatten(graph.inputs)[place].ndim
    sums = np.zeros((3, norm.moving_mean.shape[1]))
    for batch in read():
        values = tree.flatten(table.contexts.feed(batch.x, batch.ids))[place].astype("float64")
        if values.ndim != rank:  # Keras adds or drops a last axis of 1.
            values = values[..., None] if values.ndim < rank else values[..., 0]
        counts = np.isfinite(values) & (values != padding).any(axis=-1, keepdims=True)
        values = np.where(counts, values, 0)
        for i, part in enumerate((counts, values, values**2)):
            sums[i] += np.moveaxis(part, norm.axis, 0).reshape(sums.shape[1], -1).sum(axis=1)
    return sums

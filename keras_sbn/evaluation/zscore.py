"""The cheap rival of adapting: standardizing each context's inputs."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_sbn.evaluation.splitter import Split
from keras_sbn.evaluation.study_data import StudyData
from keras_sbn.graph.finding import sublayers
from keras_sbn.graph.inlining import inline, origin
from keras_sbn.graph.steps import Graph, match

# These read exact values: ids, or the padding of a sequence.
_EXACT = (
    layers.Embedding,
    layers.CategoryEncoding,
    layers.IntegerLookup,
    layers.Hashing,
    layers.Masking,
)


@dataclass(frozen=True)
class ZScore:
    """Gives each context's channels the mean and deviation of all training rows.

    That scale is kept, and not 0 and 1, because the model may expect it.

    Attributes:
        wanted: The structure of `x`, with True for each array that holds measurements.
        axis: The axis of the channels.
    """

    wanted: Any
    axis: int

    def apply(self, data: StudyData, split: Split, rows: np.ndarray) -> Any:
        """The inputs of `rows`, by the moments of the rows that `split` trains or adapts on."""
        ids, known = data.contexts, np.concatenate([split.train, split.adapt])

        def standardize(array: np.ndarray) -> np.ndarray:
            result = np.empty((len(rows), *array.shape[1:]), keras.config.floatx())
            usual_mean, usual_deviation = self._moments(array[split.train])
            for k in np.unique(ids[rows]):
                mean, deviation = self._moments(array[known[ids[known] == k]])
                scores = (array[rows[ids[rows] == k]] - mean) / deviation
                result[ids[rows] == k] = scores * usual_deviation + usual_mean
            return result

        return tree.map_structure(
            lambda array, wanted: standardize(array) if wanted else array[rows], data.x, self.wanted
        )

    def _moments(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        axes = (0, *(axis for axis in range(1, array.ndim) if axis != self.axis % array.ndim))
        varies = array.max(axes, keepdims=True) > array.min(axes, keepdims=True)
        deviation = np.where(varies, array.std(axes, "float64", keepdims=True), 1)
        return array.mean(axes, "float64", keepdims=True), deviation


def plan_zscore(model: keras.Model, x: Any) -> ZScore:
    """How to standardize those of the inputs `x` of `model` that hold measurements."""
    graph, arrays = inline(model), tree.flatten(x)
    places = tree.pack_sequence_as(x, list(range(len(arrays))))
    inputs = zip(tree.flatten(graph.inputs), match(graph.inputs, places), strict=True)
    measured = {
        place
        for tensor, place in inputs
        if place is not None and _holds_measurements(graph, tensor, arrays[place])
    }
    formats = [getattr(part, "data_format", None) for part in sublayers(model)]
    wanted = tree.map_structure(lambda place: place in measured, places)
    return ZScore(wanted, 1 if "channels_first" in formats else -1)


def _holds_measurements(graph: Graph, tensor: keras.KerasTensor, array: np.ndarray) -> bool:
    if array.dtype.kind not in "biuf" or not keras.backend.is_float_dtype(tensor.dtype):
        return False
    steps = [s for s in graph.steps if any(origin(graph, x) is tensor for x in s.inputs)]
    readers = [step.operation for step in steps]
    # An embedding inside a custom layer may be for positions, so it counts only beside integers.
    if array.dtype.kind != "f":
        readers += [part for step in steps for part in sublayers(step.operation)]
    return not any(isinstance(reader, _EXACT) for reader in readers)

"""The cheap rival of adapting: standardizing each context's inputs."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_sbn.arguments import is_integer
from keras_sbn.evaluation.splitter import Split
from keras_sbn.evaluation.study_data import StudyData
from keras_sbn.graph.finding import sublayers
from keras_sbn.graph.inlining import inline, is_weightless, origin
from keras_sbn.graph.steps import Graph, match

# These read exact values: ids, or the padding of a sequence.
_EXACT = (
    layers.Embedding,
    layers.CategoryEncoding,
    layers.IntegerLookup,
    layers.Hashing,
    layers.Masking,
)
# By name, since the classes behind `keras.ops` are not public.
_MOVING = ("Permute", "Reshape", "Transpose", "Swapaxes", "Moveaxis", "ExpandDims")


@dataclass(frozen=True)
class ZScore:
    """Gives each context's channels the mean and deviation of all training rows.

    That scale is kept, and not 0 and 1, because the model may expect it.

    Attributes:
        wanted: The structure of `x`, with True for each array that holds measurements.
        axis: The axis of the channels, or None if it is not known.
    """

    wanted: Any
    axis: int | None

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
        channels = (self.axis or -1) % array.ndim if array.ndim > 2 else 1
        axes = tuple(axis for axis in range(array.ndim) if axis != channels)
        varies = array.max(axes, keepdims=True) > array.min(axes, keepdims=True)
        deviation = np.where(varies, array.std(axes, "float64", keepdims=True), 1)
        return array.mean(axes, "float64", keepdims=True), deviation


def plan_zscore(model: keras.Model, x: Any, axis: int | None) -> ZScore:
    """How to standardize those of the inputs `x` of `model` that hold measurements."""
    graph, arrays = inline(model), tree.flatten(x)
    places = tree.pack_sequence_as(x, list(range(len(arrays))))
    inputs = zip(tree.flatten(graph.inputs), match(graph.inputs, places), strict=True)
    measured = {
        place: tensor
        for tensor, place in inputs
        if place is not None and _holds_measurements(graph, tensor, arrays[place])
    }
    rank = max((arrays[place].ndim for place in measured), default=2)
    if axis is None:
        formats = [getattr(part, "data_format", None) for part in sublayers(model)]
        usual = 1 if "channels_first" in formats else -1
        is_plain = (_has_channels(graph, measured[k], arrays[k].shape, usual) for k in measured)
        axis = usual if all(is_plain) else None
    elif not is_integer(axis, 1 - rank, rank - 1) or axis == 0:
        raise ValueError(
            f"`input_axis` must be one of the {rank} axes of `x`, and not that of its rows. "
            f"Received: input_axis={axis!r}"
        )
    return ZScore(tree.map_structure(lambda place: place in measured, places), axis)


def _has_channels(
    graph: Graph, tensor: keras.KerasTensor, shape: tuple[int, ...], axis: int
) -> bool:
    """Whether the model plainly takes this axis of an input for its channels.

    A single channel beside two other axes may be a grey image, or electrodes by time. A model
    that reshapes or transposes before its first weights has its channels elsewhere.
    """
    if len(shape) <= 2 or (len(shape) == 3 and shape[axis] == 1):
        return True
    reached = {id(tensor)}
    for step in graph.steps:
        if is_weightless(step) and reached.intersection(map(id, step.inputs)):
            if type(step.operation).__name__ in _MOVING:
                return False
            reached.update(map(id, step.outputs))
    return shape[axis] > 1


def _holds_measurements(graph: Graph, tensor: keras.KerasTensor, array: np.ndarray) -> bool:
    if array.dtype.kind not in "biuf" or not keras.backend.is_float_dtype(tensor.dtype):
        return False
    steps = [s for s in graph.steps if any(origin(graph, x) is tensor for x in s.inputs)]
    readers = [step.operation for step in steps]
    # An embedding inside a custom layer may be for positions, so it counts only beside integers.
    if array.dtype.kind != "f":
        readers += [part for step in steps for part in sublayers(step.operation)]
    return not any(isinstance(reader, _EXACT) for reader in readers)

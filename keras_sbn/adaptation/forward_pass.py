"""One forward pass that solves each layer's statistics as the rows go by."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_sbn.adaptation.matching import Aim, matched_statistics
from keras_sbn.contexts.id_input import SBN, Contexts
from keras_sbn.layers.sbn.context import UNKNOWN
from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import Moments, sample_moments
from keras_sbn.runtime.compiling import compiled_inference, padded_size
from keras_sbn.runtime.host import count_rows, read_row, take_rows
from keras_sbn.runtime.interception import watch

# A pass holds all its rows' activations at once, so it takes fewer rows when they are large.
_MOST_ROWS = 1024
_LEAST_ROWS = 64
_MOST_VALUES = 2**22


class Result(NamedTuple):
    """What a pass found. Statistics hold the channels of all layers side by side."""

    statistics: np.ndarray  # (2, channels): the mean and variance that the rows were given
    outputs: Any
    samples: list[list[Moments]]  # each row's moments, for each call of each layer


class Passes:
    """Runs `network` on rows of one context, and changes nothing in it."""

    def __init__(self, network: keras.Model, contexts: Contexts) -> None:
        self.contexts, self.layers = contexts, contexts.layers
        self.widths = [layer.moving_mean.shape[1] for layer in self.layers]
        ends = np.cumsum(self.widths).tolist()
        self.columns = [slice(end - n, end) for end, n in zip(ends, self.widths, strict=True)]
        self.epsilon = self.by_channel([layer.epsilon for layer in self.layers])
        self._network = network
        self._run = compiled_inference(network, self._trace)

    def by_channel(self, values: Any) -> np.ndarray:
        """Repeats one value per layer for each of its channels."""
        return np.repeat(values, self.widths)

    def stored(self, k: int) -> np.ndarray:
        """The statistics that context `k` has now."""
        rows = read_row([w for x in self.layers for w in (x.moving_mean, x.moving_variance)], k)
        return np.stack([np.concatenate(rows[0::2]), np.concatenate(rows[1::2])])

    def run(self, x: Any, own: int, start: np.ndarray, aim: Aim | None = None) -> Result:
        """Moves from the statistics `start` towards `aim`, or with None stays there.

        Gamma, beta and the prior are those of context `own`.
        """
        rows = count_rows(x, "x")
        places = np.arange(padded_size(rows, values_per_row(x)))
        # Padding is marked in the ids, which follow the rows through any reshaping.
        ids = np.where(places < rows, own, UNKNOWN).astype("int32")
        inputs = self.contexts.feed(x if len(places) == rows else take_rows(x, places % rows), ids)
        table = np.stack(np.broadcast_arrays(*start, *(aim or Aim(0.0, 1.0, 0.0))))
        statistics, outputs, samples = self._run(inputs, np.array([own], "int32"), table)

        def unpadded(values: np.ndarray) -> np.ndarray:
            return values[: len(values) * rows // len(places)] if values.ndim else values

        samples = [[Moments(*map(unpadded, call)) for call in calls] for calls in samples]
        return Result(statistics, tree.map_structure(unpadded, outputs), samples)

    def _trace(self, inputs: Any, own: Tensor, table: Tensor) -> Any:
        index = {id(layer): i for i, layer in enumerate(self.layers)}
        solved: dict[int, tuple[Tensor, Tensor]] = {}
        samples: list[list[tuple[Tensor, ...]]] = [[] for _ in self.layers]

        def read(layer: SBN, weight: keras.Variable) -> Tensor:
            values = backend.snapshot(weight, layer.moving_mean.dtype)
            is_table = layer.per_context_affine or weight is layer.priors
            return backend.gather(values, own) if is_table else values

        def stand_in(layer: SBN, x: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor | None:
            if id(layer) not in index:  # Its contexts come from elsewhere.
                return None
            i = index[id(layer)]
            moments = sample_moments(x, layer.axis, mask)
            samples[i].append(tuple(moments))
            if i not in solved:  # A shared layer has one set of statistics for all its calls.
                mean, variance, *aim = ops.unstack(
                    ops.cast(table[:, self.columns[i]], ops.dtype(x))
                )
                real = ops.reshape(ids, (-1,)) >= 0
                solved[i] = matched_statistics(
                    moments, real, mean, variance, Aim(*aim), layer.epsilon
                )
            mean, variance = solved[i]
            gamma = read(layer, layer.gamma) if layer.scale else 1.0
            beta = read(layer, layer.beta) if layer.center else 0.0
            prior = read(layer, layer.priors) if layer.prior_scaling else 1.0
            slope = gamma / backend.sqrt((variance + layer.epsilon) * prior)
            return backend.scale_and_shift(x, slope, beta - mean * slope, layer.axis)

        with watch(stand_in):
            outputs = self._network(inputs, training=False)
        found = [
            ops.cast(ops.concatenate(list(solved[i])), ops.dtype(table))
            if i in solved
            else table[:2, columns]
            for i, columns in enumerate(self.columns)
        ]
        return ops.concatenate(found, axis=1), outputs, samples


def values_per_row(x: Any) -> int:
    return sum(int(np.prod(part.shape[1:])) for part in tree.flatten(x) if part is not None)


def row_shapes(x: Any) -> tuple[tuple[int, ...], ...]:
    """Rows can share a pass only if these are equal. Batches of sequences may differ in them."""
    return tuple(part.shape[1:] for part in tree.flatten(x) if part is not None)


def most_rows(x: Any) -> int:
    """How many rows like those of `x` one pass may take."""
    return int(np.clip(_MOST_VALUES // max(values_per_row(x), 1), _LEAST_ROWS, _MOST_ROWS))

"""Measures the population statistics of normalization layers, each after those that feed it.

One pass in training mode would not do: a layer would be measured behind others that normalize by
each batch's statistics, and at inference those use the population's. So all batches advance to
the first layer that is not measured yet, and wait there until it is.
"""

import ctypes
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import tree

from keras_sbn.graph.finding import describe
from keras_sbn.ops import Tensor
from keras_sbn.ops.moments import sample_moments
from keras_sbn.runtime import processes
from keras_sbn.runtime.host import all_or_nothing, assign, map_arrays, to_host
from keras_sbn.runtime.interception import StopCall, scratch_weights
from keras_sbn.statistics.population import Norm, Population
from keras_sbn.statistics.route import Cursor, Route, size_of
from keras_sbn.statistics.source import Source

T = TypeVar("T")
Populations = dict[Norm, Population]

# For a shared layer that feeds itself, whose statistics are a fixed point found by iteration.
_MAX_PASSES = 50
_TOLERANCE = 1e-4
# Each small tensor that waits can pin the memory of the large ones that were freed around it.
_BATCHES_PER_RELEASE = 16


def calibrate(
    model: keras.Model,
    layers: Sequence[Norm],
    source: Source,
    verbose: int = 0,
    review: Callable[[Populations], None] | None = None,
) -> Populations:
    """Sets the statistics of those of `layers` that `model` calls: of all of them, or of none.

    `review` sees the model with the new statistics before they are stored, and may refuse them.
    """
    calibration = _Calibration(model, layers, source, verbose)
    # Until all is measured, assignments reach only the scope.
    with scratch_weights(model):
        with calibration.route.watching():
            calibration.run()
        if review and calibration.measured:
            review(calibration.measured)
        staged = {layer: layer.get_weights() for layer in calibration.measured}
    if not staged:
        raise ValueError(
            "Argument `model` must hold a SupervisedBatchNormalization layer that is given a "
            f"context, but {describe(model)} has none. All of them are given None, or not called."
        )
    with all_or_nothing(weight for layer in staged for weight in layer.weights):
        for layer, weights in staged.items():
            layer.set_weights(weights)
    return calibration.measured


class _Calibration:
    def __init__(
        self, model: keras.Model, layers: Sequence[Norm], source: Source, verbose: int
    ) -> None:
        self.model, self.layers, self.source = model, list(layers), source
        self.route = Route(model, layers)
        self.measured: Populations = {}
        self._alone = not source.sharded or processes.rank_and_count()[1] == 1
        self._starts: list[Cursor] | None = None
        self._progress = keras.utils.Progbar(len(layers), verbose=verbose, unit_name="layer")

    def run(self) -> None:
        self._gather(self._keep_inputs)
        if shared := self._sweep():
            self._settle(shared)
        self._progress.update(len(self.layers))

    def _gather(self, step: Callable[[], T]) -> list[T]:
        return [step()] if self._alone else processes.gather(step)

    def _read(self) -> Iterator[Cursor]:
        if self._starts is not None:
            return iter(self._starts)
        return (self.route.start(x, self.source.argument) for x in self.source.batches(self.model))

    def _fits(self, count: int, size: int) -> bool:
        """Inputs and activations get half the budget each. One batch is in memory anyway."""
        return count == 1 or size <= self.source.cache_bytes / 2

    def _keep_inputs(self) -> None:
        starts, size = [], 0
        for cursor in self._read():
            # A data set may fill the same buffer for each batch.
            starts.append(cursor._replace(values=map_arrays(np.array, cursor.values)))
            size += size_of(cursor.values)
            if not self._fits(len(starts), size):
                return
        self._starts = starts
        if self._alone and len(starts) > 1 and self.route.repeats_work:
            self._join(starts)

    def _join(self, starts: list[Cursor]) -> None:
        """Makes one batch of all if that fits, since a single batch never has to wait."""
        arrays = [[x for x in tree.flatten(s.values) if x is not None] for s in starts]
        if len({tuple(x.shape[1:] for x in batch) for batch in arrays}) > 1:
            return
        rows = [len(batch[0]) for batch in arrays]
        if self.route.takes_any_batch_size and self._fits(
            len(starts), self.route.peak_bytes(starts[0]) * sum(rows) // rows[0]
        ):
            values = tree.map_structure(
                lambda *parts: None if parts[0] is None else np.concatenate(parts),
                *(cursor.values for cursor in starts),
            )
            self._starts = [starts[0]._replace(values=values)]

    def _sweep(self, held: Collection[Norm] = ()) -> set[Norm]:
        """Measures all layers but `held`. Returns those with calls that came too late to count."""
        done = set(held)
        counted: Counter[Norm] = Counter()
        found: Populations = {}
        waiting: deque[Cursor] | None = None
        in_passing = self._alone and len(self._starts or ()) == 1

        def store(populations: Populations) -> None:
            self._store(populations)
            done.update(populations)
            found.clear()

        def observe(layer: Norm, x: Tensor, context: Tensor, mask: Tensor | None) -> None:
            if layer not in done:
                _add(found, layer, x, context, mask)
                counted[layer] += 1
                if not in_passing:
                    raise StopCall
                store(found)

        def advance() -> tuple[dict[int, Population], list[int]]:
            nonlocal waiting
            cursors = self._read() if waiting is None else _drain(waiting)
            waiting, size = deque(), 0
            made: Counter[Norm] = Counter()
            for cursor in cursors:
                cursor = self.route.run(cursor, observe)
                made.update(cursor.calls)
                if waiting is not None:
                    waiting.append(cursor)
                    if len(waiting) % _BATCHES_PER_RELEASE == 0:
                        _release_free_memory()
                    size += size_of(cursor.values)
                    waiting = waiting if self._fits(len(waiting), size) else None
            late = [i for i, layer in enumerate(self.layers) if made[layer] > counted[layer]]
            return self._by_index(found), late

        while True:
            parts, late = zip(*self._gather(advance), strict=True)
            if not any(parts):
                return {self.layers[i] for indices in late for i in indices}
            store(self._merged(parts))

    def _pass(self, layers: Collection[Norm]) -> Populations:
        """Pools all the calls of each of `layers`, under the statistics as they are."""
        found: Populations = {}

        def observe(layer: Norm, x: Tensor, context: Tensor, mask: Tensor | None) -> None:
            if layer in layers:
                _add(found, layer, x, context, mask)

        def run() -> dict[int, Population]:
            for cursor in self._read():
                self.route.run(cursor, observe)
            return self._by_index(found)

        return self._merged(self._gather(run))

    def _settle(self, shared: set[Norm]) -> None:
        """Repeats passes until the statistics that they measure are those that they used."""
        # One pass for each layer is exact unless a layer feeds itself, or one called before it.
        order = list(self.measured)
        for layer in order[min(map(order.index, shared)) :]:
            self._store(self._pass([layer]))
        rates: dict[Norm, Any] = dict.fromkeys(order, 0.5)
        gaps: dict[Norm, Any] = dict.fromkeys(order, 0.0)
        for _ in range(_MAX_PASSES):
            error = 0.0
            moves: list[tuple[keras.Variable, np.ndarray]] = []
            for layer, population in self._pass(order).items():
                weights = layer.moving_mean, layer.moving_variance
                found = np.stack([population.mean, population.variance])
                used = np.stack([weight.numpy() for weight in weights]).reshape(found.shape)
                gap = np.where(population.rows[:, None] > 0, found.astype(used.dtype) - used, 0.0)
                spread = np.maximum(found[1] + layer.epsilon, np.finfo("float32").tiny)
                error = max(error, np.nanmax(abs(gap) / np.stack([spread**0.5, spread])))
                if layer in shared:
                    # Whole steps can swing ever wider, so shorten those that overshoot.
                    change = np.where(gap * gaps[layer] < 0, 0.5, 1.2)
                    rates[layer], gaps[layer] = np.minimum(rates[layer] * change, 1), gap
                    moves += zip(weights, used + rates[layer] * gap, strict=True)
            if error <= _TOLERANCE:
                return
            for weight, value in moves:
                assign(weight, value.reshape(weight.shape))
            if len(shared) < len(order):
                self._sweep(held=shared)
        warnings.warn(
            f"The statistics of shared layers {[x.name for x in order if x in shared]} depend on "
            f"themselves, and were still moving after {_MAX_PASSES} passes.",
            stacklevel=5,
        )

    def _by_index(self, found: Populations) -> dict[int, Population]:
        return {self.layers.index(layer): population for layer, population in found.items()}

    def _merged(self, parts: Sequence[dict[int, Population]]) -> Populations:
        merged: Populations = {}
        for part in parts:
            for index, population in part.items():
                if merged.setdefault(self.layers[index], population) is not population:
                    merged[self.layers[index]].merge(population)
        return merged

    def _store(self, populations: Populations) -> None:
        for layer, population in populations.items():
            if not population.rows.any():
                raise ValueError(
                    f"Argument `{self.source.argument}` must hold a row of a known context, but "
                    f"every row that reaches layer '{layer.name}' is unknown (-1), fully masked "
                    "or not finite."
                )
            population.store(layer)
        self.measured |= populations
        if len(self.measured) < len(self.layers):
            self._progress.update(len(self.measured))


def _add(found: Populations, layer: Norm, x: Tensor, context: Tensor, mask: Tensor | None) -> None:
    if layer not in found:
        found[layer] = Population(layer)
    count, mean, variance = map(to_host, sample_moments(x, layer.axis, mask))
    found[layer].add(count, mean, variance, to_host(context))


def _drain(cursors: deque[Cursor]) -> Iterator[Cursor]:
    while cursors:
        yield cursors.popleft()


def _release_free_memory() -> None:
    """Hands back freed memory that glibc holds on to, because small live blocks lie among it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

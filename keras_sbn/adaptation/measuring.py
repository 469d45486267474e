"""Reads the training data again, context by context, for its statistics."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_sbn.adaptation.forward_pass import Passes, most_rows, row_shapes
from keras_sbn.adaptation.matching import Aim
from keras_sbn.runtime import processes
from keras_sbn.runtime.host import join_rows, take_rows
from keras_sbn.statistics.population import Population
from keras_sbn.statistics.rows import Batch

# Rows wait until their context has enough for a pass, up to this many passes' worth in all.
_WAITING_PASSES = 16


def by_context(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same rows, in batches of one context and shape that are as large as a pass can take."""
    waiting: dict[Any, list[Batch]] = {}
    sizes: dict[Any, int] = {}

    def release(key: Any) -> Iterator[Batch]:
        rows, size = join_rows(waiting.pop(key)), sizes.pop(key)
        for part in np.array_split(np.arange(size), -(-size // most_rows(rows.x))):
            yield take_rows(rows, part)

    for batch in batches:
        limit, shapes = most_rows(batch.x), row_shapes(batch)
        for k in np.unique(batch.ids).tolist():
            rows, key = np.flatnonzero(batch.ids == k), (k, shapes)
            if key in sizes and sizes[key] + len(rows) > limit:
                yield from release(key)
            waiting.setdefault(key, []).append(take_rows(batch, rows))
            sizes[key] = sizes.get(key, 0) + len(rows)
        while sum(sizes.values()) > _WAITING_PASSES * limit:
            yield from release(max(sizes, key=sizes.__getitem__))
    for key in list(waiting):
        yield from release(key)


def measure_statistics(
    passes: Passes, batches: Iterable[Batch], moving: Sequence[bool]
) -> list[Population]:
    """Each layer's input by context, with the `moving` layers before it measured on the way.

    That is exact for a context whose rows fit in one pass. A larger one is measured in parts.
    """
    aim = Aim(0.0, -1.0, passes.by_channel(moving))

    def measure() -> list[Population]:
        populations = [Population(layer) for layer in passes.layers]
        for batch in by_context(batches):
            result = passes.run(batch.x, batch.ids[0], passes.stored(batch.ids[0]), aim)
            for population, calls in zip(populations, result.samples, strict=True):
                for call in calls:
                    population.add(*call, np.full(len(call.mean), batch.ids[0]))
        return populations

    populations, *others = processes.gather(measure)
    for other in others:
        for population, part in zip(populations, other, strict=True):
            population.merge(part)
    return populations

"""A reservoir sample of a stream of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_sbn.runtime.host import count_rows, join_rows, take_rows


class Sample:
    """A uniform, repeatable sample: each row draws a number, and the lowest numbers stay.

    Rows are an array, or a nest of arrays. `limit(rows)` says how many like these to keep.
    """

    def __init__(self, limit: Callable[[Any], int], seed: Any = 0) -> None:
        self._limit, self._random = limit, np.random.default_rng(seed)
        self._parts: list[tuple[np.ndarray, Any]] = []
        self._held, self._bar = 0, 1.0
        self.seen = 0

    def add(self, rows: Any) -> None:
        draws = self._random.random(count_rows(rows, "x"))
        # Indexing copies, and a data set may fill the same buffer for each batch.
        self._parts.append(take_rows((draws, rows), np.flatnonzero(draws < self._bar)))
        self._held, self.seen = self._held + len(self._parts[-1][0]), self.seen + len(draws)
        if self._held > 2 * self._limit(rows):
            self.rows()
            self._bar = self._parts[0][0][-1]

    def rows(self) -> Any:
        """The sample so far, in random order. So its first rows are a uniform sample too."""
        draws, rows = join_rows(self._parts)
        self._parts = [take_rows((draws, rows), np.argsort(draws)[: self._limit(rows)])]
        self._held = len(self._parts[0][0])
        return self._parts[0][1]

"""The rows of a stream that an estimate rests on."""

import copy
from typing import Any

import numpy as np

from keras_sbn.adaptation.estimator import Estimate
from keras_sbn.adaptation.forward_pass import most_rows
from keras_sbn.runtime.host import count_rows, join_rows, take_rows

_WINDOW_ROWS = 128
# Even a row of a rare class leaves once this many windows' worth have come after it.
_OLDEST_WINDOWS = 4
# The rows that each new one may cost in passes. Earlier, every call is solved whatever it costs.
_PASSES_PER_ROW = 6
_EAGER_WINDOWS = 2
# Rows that wait for a prediction push others out of this share of the window, or if there are very
# many, with this share of their number.
_WAITING_SHARE = 0.25


class Window:
    """The recent rows of a stream. It is a value: `with_rows` and `solved` return new ones.

    When it is full, the oldest rows of the commonest predicted class leave first. So a long run of
    one class does not push out the others.
    """

    def __init__(self, start: np.ndarray, earlier_rows: int) -> None:
        self.start = start  # The statistics that each estimate sets out from.
        self.earlier_rows = earlier_rows
        self.x: list[Any] | None = None
        self.classes = self.times = np.empty(0, int)  # A class is -1 until it has been predicted.
        self.count = self.waiting = self.cost = 0
        self.report: Any = None

    @property
    def total(self) -> int:
        return self.earlier_rows + self.count

    @property
    def is_due(self) -> bool:
        is_early = self.count <= _EAGER_WINDOWS * _WINDOW_ROWS
        return is_early or _PASSES_PER_ROW * self.waiting >= self.cost

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self.x or () if part is not None)

    def with_rows(self, x: list[Any]) -> "Window":
        rows, new = count_rows(x, "x"), copy.copy(self)
        new.count, new.waiting = self.count + rows, self.waiting + rows
        times = np.append(self.times, np.arange(self.count, new.count))
        classes = np.append(self.classes, np.full(rows, -1))
        size = min(_WINDOW_ROWS, most_rows(x))
        # How many newer rows of its class each row has. Waiting rows come first or last.
        is_recent = times >= new.count - _WAITING_SHARE * max(size, new.waiting)
        behind = np.where(is_recent, 0, len(times))
        for label in np.unique(classes[classes >= 0]):
            behind[classes == label] = np.arange((classes == label).sum(), 0, -1)
        order = np.lexsort((-times, behind))
        kept = np.sort(order[times[order] >= new.count - _OLDEST_WINDOWS * size][:size])
        new.x = take_rows(x if self.x is None else join_rows([self.x, x]), kept)
        new.times, new.classes = times[kept], classes[kept]
        return new

    def solved(self, found: Estimate, report: Any) -> "Window":
        new = copy.copy(self)
        new.classes, new.report = found.classes, report
        new.start = found.next_start
        new.waiting, new.cost = 0, found.passes * len(found.classes)
        return new

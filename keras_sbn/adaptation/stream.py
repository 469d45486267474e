"""The recent rows of each stream, which `update` solves again as new ones come."""

import dataclasses
from typing import Any

import numpy as np

from keras_sbn.adaptation.estimator import PREDICTION_SKEW, Estimate, Start
from keras_sbn.adaptation.report import FEW_ROWS, Report
from keras_sbn.contexts.names import Name
from keras_sbn.runtime.host import join_rows, take_rows

WINDOW_ROWS = 128
# Even a row of a rare class leaves once this many windows' worth have come after it.
_OLDEST_WINDOWS = 4
# A young stream is solved at every call, and after so many windows only this often per window.
_EAGER_WINDOWS, _SOLVES_PER_WINDOW = 2, 1.5
# Rows that wait for a prediction push others out of this share of the window, or if there are very
# many, with this share of their number.
_WAITING_SHARE = 0.25
# Past this, the windows that were updated longest ago are dropped. Their statistics stay.
_WINDOW_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Window:
    """The recent rows of a stream. It is a value: `with_rows` and `solved` return new ones.

    When it is full, the oldest rows of the commonest predicted class leave first. So a long run of
    one class does not push out the others. A label stays with its row for one window's worth of
    rows, while the statistics settle, and then joins `start.taught` for good.

    Attributes:
        earlier: The rows that the context had seen before this window, and `count` those since.
        labels: Each row's, or -1. `classes` has the predictions, which are -1 until there is one.
        times: Each row's place in the stream.
        waiting: The rows since the last solve.
    """

    start: Start
    earlier: int
    x: list[Any] | None = None
    labels: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, int))
    classes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, int))
    times: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, int))
    count: int = 0
    waiting: int = 0
    report: Report | None = None

    @property
    def total(self) -> int:
        return self.earlier + self.count

    @property
    def is_due(self) -> bool:
        is_young = self.count <= _EAGER_WINDOWS * WINDOW_ROWS or self.report is None
        is_behind = _SOLVES_PER_WINDOW * self.waiting >= len(self.times)
        return self.waiting > 0 and (is_young or is_behind)

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self.x or () if part is not None)

    def with_rows(self, x: list[Any], labels: np.ndarray, size: int) -> "Window":
        """With these rows too, and `size` rows at most unless more than that have labels."""
        count, waiting = self.count + len(labels), self.waiting + len(labels)
        # Of a long recording in one call, a sample stands for all.
        is_sampled = np.random.default_rng(count).permutation(len(labels)) < size
        x, labels = take_rows((x, labels), np.flatnonzero(is_sampled | (labels >= 0)))
        times = np.append(self.times, np.arange(count - len(labels), count))
        classes, labels = np.append(self.classes, labels), np.append(self.labels, labels)
        # How many newer rows of its class each row has. Waiting rows come first or last.
        behind = np.where(times >= count - _WAITING_SHARE * max(size, waiting), 0, len(times))
        for label in np.unique(classes[classes >= 0]):
            behind[classes == label] = np.arange((classes == label).sum(), 0, -1)
        order = np.lexsort((-times, behind, labels < 0))
        order = order[times[order] >= count - _OLDEST_WINDOWS * size][:size]
        kept = np.union1d(order, np.flatnonzero(labels >= 0))
        x = x if self.x is None else join_rows([self.x, x])
        # What was seen before the window opened tells its first outliers from a new normal.
        start = self.start._replace(rows=max(min(self.earlier, size) - count, 0))
        x, labels, classes, times = take_rows((x, labels, classes, times), kept)
        return Window(start, self.earlier, x, labels, classes, times, count, waiting, self.report)

    def solved(self, found: Estimate, report: Report, size: int) -> "Window":
        x, labels, times = take_rows((self.x, self.labels, self.times), found.kept)
        start, is_ripe = self.start, times < self.count - size
        classes = 0 * labels if found.logits is None else found.logits.argmax(axis=1)
        if start.taught is not None and found.head is not None:
            taught = start.taught.with_rows(found.seen.features, np.where(is_ripe, labels, -1))
            trust = found.head.trust if taught.counts.sum() > start.taught.counts.sum() else 0.0
            start = start._replace(taught=taught._replace(trust=max(taught.trust, trust)))
            start = start._replace(head=found.head if taught.counts.any() else None)
        # What rows of all classes have shown must outlast a long run of one class.
        if found.mix is not None and found.skew < PREDICTION_SKEW and len(labels) >= FEW_ROWS:
            start = start._replace(statistics=found.statistics, is_pooled=False)
        classes, labels = np.where(labels >= 0, labels, classes), np.where(is_ripe, -1, labels)
        window = Window(start, self.earlier, x, labels, classes, times, self.count, 0, report)
        return window.with_rows(take_rows(x, slice(0)), labels[:0], size)


class Windows:
    """The window of each stream, in bounded memory. None of it is ever saved."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._windows: dict[Name, Window] = {}
        self._bytes = 0

    def get(self, name: Name) -> Window | None:
        return self._windows.get(name)

    def put(self, name: Name, window: Window | None = None) -> None:
        if (old := self._windows.pop(name, None)) is not None:
            self._bytes -= old.bytes
        if window is not None:
            self._windows[name] = window
            self._bytes += window.bytes
        while self._bytes > _WINDOW_BYTES and len(self._windows) > 1:
            self._bytes -= self._windows.pop(next(iter(self._windows))).bytes

"""`adapt` and `update`: from a user's rows to the states of contexts, before anything changes."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_sbn.adaptation.estimator import Estimate, estimate
from keras_sbn.adaptation.forward_pass import most_rows, row_shapes
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.report import Report
from keras_sbn.adaptation.sampling import Window
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.table import State, Table
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.runtime.sampling import Sample
from keras_sbn.runtime.streaming import is_data_set
from keras_sbn.statistics.labels import check_labels
from keras_sbn.statistics.rows import finite_rows, read_parts

# Past this, the windows that were updated longest ago are dropped. Their statistics stay.
_WINDOW_BYTES = 2**28
_NO_REFERENCE = (
    "The model has no reference, so it cannot tell a new context from a new class mix, and adapts "
    "only a little. Call `set_reference(x, y, context)` on its training data, or `fit`."
)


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


@dataclasses.dataclass
class Change:
    """What is to become of one context. A `state` of None leaves its statistics."""

    report: Report
    state: State | None
    window: Window | None = None


def adapt(knowledge: Knowledge, x: Any, context: Any, y: Any) -> dict[Name, Change]:
    changes, labels = {}, _check_labels(knowledge, x, y)
    for name, parts in _by_name(knowledge.table, x, context, labels):
        sample, dropped, last = Sample(lambda rows: most_rows(rows[0])), 0, None
        for rows, known, bad in parts:
            _check_shapes(name, last, rows)
            sample.add((rows, known))
            dropped, last = dropped + bad, rows
        _check_any(name, sample.seen)
        rows, known = sample.rows()
        start = knowledge.passes.stored(knowledge.table.pooled)
        found = estimate(knowledge, rows, knowledge.table.own_id(name), start, known)
        report = _report(knowledge, name, found, dropped)
        changes[name] = Change(report, _state(knowledge, name, found.statistics, found.rows))
    return changes


def update(
    knowledge: Knowledge, windows: Windows, x: Any, context: Any, y: Any
) -> dict[Name, Change]:
    changes = {}
    for name, parts in _by_name(knowledge.table, x, context, None):
        own, dropped = knowledge.table.own_id(name), 0
        earlier = int(knowledge.table.rows[own]) if name in knowledge.table.ids else 0
        before = window = windows.get(name) or Window(knowledge.passes.stored(own), earlier)
        for rows, _, bad in parts:
            _check_shapes(name, window.x, rows)
            window, dropped = window.with_rows(rows), dropped + bad
        # A stream that is under way outlives a call in which every row is left out.
        _check_any(name, window.count)
        if window.count > before.count and window.is_due:
            found = estimate(knowledge, window.x, own, window.start)
            report = _report(knowledge, name, found, dropped)
            window = window.solved(found, report)
            changes[name] = Change(
                report, _state(knowledge, name, found.statistics, window.total), window
            )
        else:
            notes = [
                *_warned(_dropped(dropped)),
                *(w for w in window.report.warnings if "NaN" not in w),
            ]
            changes[name] = Change(
                dataclasses.replace(window.report, warnings=tuple(notes)), None, window
            )
    return changes


def _by_name(
    table: Table, x: Any, context: Any, labels: np.ndarray | None
) -> Iterator[tuple[Name, Iterator[tuple[list[Any], np.ndarray | None, int]]]]:
    """For each name, its finite rows in parts, with their labels and the number left out."""

    def parts(x: Any, labels: np.ndarray | None) -> Iterator[tuple[Any, Any, int]]:
        for part, known in read_parts(table, x, labels):
            finite = finite_rows(part)
            known = None if labels is None else known
            yield *take_rows((part, known), np.flatnonzero(finite)), int((~finite).sum())

    names, index = read_names(context)
    if not index.ndim:
        yield check_named(names)[0], parts(x, labels)
        return
    flat = table.contexts.check(x)
    names, index = read_names(context, count_rows((flat, labels), "x, y"))
    groups = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
    for name, rows in zip(check_named(names), groups, strict=True):
        yield name, parts(*take_rows((flat, labels), rows))


def _check_labels(knowledge: Knowledge, x: Any, y: Any) -> np.ndarray | None:
    if y is None:
        return None
    if is_data_set(x):
        raise ValueError(f"`y` can be given only with arrays. Received: x as a {type(x).__name__}")
    if knowledge.reference is None or len(knowledge.reference.shares) == 1:
        reason = (
            "no reference; call `set_reference`" if knowledge.reference is None else "no classes"
        )
        raise ValueError(f"`y` only tells `adapt` the class mix, and this model has {reason}.")
    return check_labels(y, len(knowledge.reference.shares))


def _state(knowledge: Knowledge, name: Name, statistics: np.ndarray, rows: int) -> State:
    """The state of `name` with other statistics."""
    state = knowledge.table.read(knowledge.table.own_id(name)) | {"rows": np.array(rows)}
    for i, columns in enumerate(knowledge.passes.columns):
        state[f"{i}/moving_mean"], state[f"{i}/moving_variance"] = statistics[:, columns]
        state[f"{i}/samples_seen"] = np.array(rows)
    return state


def _check_any(name: Name, rows: int) -> None:
    if not rows:
        raise ValueError(f"Every row of context {name!r} in `x` holds NaN or inf, or it has none.")


def _check_shapes(name: Name, earlier: list[Any] | None, rows: list[Any]) -> None:
    if earlier is not None and row_shapes(earlier) != row_shapes(rows):
        raise ValueError(
            f"The rows of context {name!r} are measured together, so they must have one shape: pad "
            f"and mask them. Received: shapes {list(row_shapes(rows))} after "
            f"{list(row_shapes(earlier))}"
        )


def _dropped(rows: int) -> list[str]:
    return [f"{rows} rows of `x` hold NaN or inf, and were left out."] if rows else []


def _warned(notes: list[str]) -> list[str]:
    for note in notes:
        warnings.warn(note, stacklevel=5)
    return notes


def _report(knowledge: Knowledge, name: Name, found: Estimate, dropped: int) -> Report:
    """Faults in the call are also issued as warnings. Weak evidence is only reported."""
    faults = _warned([*_dropped(dropped), *[_NO_REFERENCE] * (knowledge.reference is None)])
    passes, pooled = knowledge.passes, knowledge.passes.stored(knowledge.table.pooled)
    before, after = (np.sqrt(s[1] + passes.epsilon) for s in (pooled, found.statistics))
    moved = (found.statistics[0] - pooled[0]) ** 2 + (after - before) ** 2
    moved = np.divide(moved, before**2, out=np.zeros_like(moved), where=before > 0)
    shift = max(float(np.sqrt(moved[columns].mean())) for columns in passes.columns)
    mix = None if found.mix is None else tuple(found.mix.tolist())
    return Report(name, found.rows, mix, shift, (*faults, *found.cautions))

"""`adapt` and `update`: from a user's rows to the states of contexts, before anything changes."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_sbn.adaptation.classifier import Head, Taught
from keras_sbn.adaptation.estimator import Estimate, Estimator, Start
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.reference import Reference
from keras_sbn.adaptation.report import Report, report_of
from keras_sbn.adaptation.stream import WINDOW_ROWS, Window, Windows
from keras_sbn.adaptation.training_data import row_shapes, rows_that_fit
from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.contexts.table import State
from keras_sbn.layers.input_normalization import InputNormalization
from keras_sbn.runtime.host import count_rows, join_rows, take_rows
from keras_sbn.runtime.sampling import Sample
from keras_sbn.runtime.streaming import is_data_set
from keras_sbn.statistics.labels import NO_CLASS, as_arrays, check_labels, log_scores
from keras_sbn.statistics.rows import finite_rows, read_parts

# However large the rows are, `adapt` takes this many without a label, and this many with one.
_LEAST_SAMPLES = (64, 256)
_SET_REFERENCE = "Call `set_reference(x, y, context)` on its training data, or `fit`."


class Change(NamedTuple):
    """What is to become of one context. A `state` of None leaves it as it is."""

    report: Report
    state: State | None
    window: Window | None = None


class Part(NamedTuple):
    """Finite rows of one context, their labels or -1, and how many others were left out."""

    x: list[Any]
    labels: np.ndarray
    dropped: int


def adapt(knowledge: Knowledge, x: Any, context: Any, y: Any) -> dict[Name, Change]:
    changes, table = {}, knowledge.table
    for name, parts in _by_name(knowledge, x, context, y):
        samples = [Sample(functools.partial(_sample_size, least)) for least in _LEAST_SAMPLES]
        dropped, last = 0, None
        for rows, labels, bad in parts:
            _check_shapes(name, last, rows)
            for sample, chosen in zip(samples, (labels < 0, labels >= 0), strict=True):
                sample.add(take_rows((rows, labels), np.flatnonzero(chosen)))
            dropped, last = dropped + bad, rows
        _check_any(name, sum(sample.seen for sample in samples))
        rows, labels = join_rows([sample.rows() for sample in samples])
        order = np.random.default_rng(0).permutation(len(labels))
        rows, labels = take_rows((rows, labels), order)
        start = _start(knowledge, table.pooled)._replace(own=table.own_id(name))
        if (found := _estimator(knowledge, rows).estimate(rows, labels, start)) is None:
            raise _overflow(name)
        report = _with_faults(knowledge, report_of(knowledge, name, found, labels), dropped)
        changes[name] = Change(report, _state(knowledge, start, found, labels, len(found.kept)))
    return changes


def update(
    knowledge: Knowledge, windows: Windows, x: Any, context: Any, y: Any
) -> dict[Name, Change]:
    changes, table = {}, knowledge.table
    for name, parts in _by_name(knowledge, x, context, y):
        own = table.own_id(name)
        earlier = int(table.rows[own]) if name in table.ids else 0
        window, state = windows.get(name) or Window(_start(knowledge, own), earlier), None
        window = dataclasses.replace(window, start=window.start._replace(own=own))
        dropped = 0
        for rows, labels, bad in parts:
            _check_shapes(name, window.x, rows)
            window, dropped = window.with_rows(rows, labels, _window_size(rows)), dropped + bad
            if (labels >= 0).any():  # A label counts at once.
                window, state = _solved(knowledge, name, window, state)
        # A stream that is under way outlives a call in which every row is left out.
        _check_any(name, window.count)
        if window.is_due:
            window, state = _solved(knowledge, name, window, state)
        if window.report is None:
            raise _overflow(name)
        changes[name] = Change(_with_faults(knowledge, window.report, dropped), state, window)
    return changes


def _solved(
    knowledge: Knowledge, name: Name, window: Window, state: State | None
) -> tuple[Window, State | None]:
    x, labels, start = window.x or [], window.labels, window.start
    if (found := _estimator(knowledge, x).estimate(x, labels, start)) is None:
        return window, state
    state = _state(knowledge, start, found, labels, window.total)
    if start.rows and found.head is not None:
        # The classifier that the context came with rests on rows that the window does not have.
        counts, stored = state["head/label_counts"], knowledge.table.read(start.own)
        share = max(
            np.mean(counts > 0) * (labels.max() >= 0), len(labels) / (len(labels) + start.rows)
        )
        for key in "head/trust", "head/kernel", "head/bias":
            state[key] = share * state[key] + (1 - share) * stored[key]
    return window.solved(found, report_of(knowledge, name, found, labels), _window_size(x)), state


def _estimator(knowledge: Knowledge, x: list[Any]) -> Estimator:
    passes, reference = knowledge.passes, knowledge.reference
    if not passes.layers and (reference is None or reference.classes is None):
        raise ValueError(
            "The network has no normalization layer, so only its classifier can adapt, and that "
            f"needs a reference with a class for each row. {_SET_REFERENCE}"
        )
    if reference is None:
        if fixed := [x for x in passes.layers if not x.trainable or type(x) is InputNormalization]:
            raise ValueError(
                f"The model has no reference, and the statistics of layer '{fixed[0].name}' need "
                f"not be those of the data that it was trained on. {_SET_REFERENCE}"
            )
        reference = Reference.assumed(len(passes.epsilon))
    return Estimator(passes, reference, knowledge.pass_rows(x))


def _start(knowledge: Knowledge, k: int) -> Start:
    """What context `k` has now."""
    table = knowledge.table
    start = Start(k, knowledge.passes.stored(k), is_pooled=k == table.pooled or not table.rows[k])
    if table.head is None:
        return start
    state = table.read(k)
    trust, kernel, bias, counts, means = (state[f"head/{x.name}"] for x in table.head.weights)
    if not counts.any():
        return start._replace(taught=Taught(counts, means))
    head = Head(float(trust), log_scores(kernel, True), log_scores(bias[None], True)[0])
    return start._replace(taught=Taught(counts, means, head.trust), head=head)


def _state(
    knowledge: Knowledge, start: Start, found: Estimate, labels: np.ndarray, rows: int
) -> State:
    state = knowledge.table.read(start.own) | {"rows": np.array(rows)}
    for i, columns in enumerate(knowledge.passes.columns):
        state[f"{i}/moving_mean"], state[f"{i}/moving_variance"] = found.statistics[:, columns]
        state[f"{i}/samples_seen"] = np.array(rows)
    if found.head is not None and start.taught is not None:
        trust, kernel, bias = found.head
        # Logits matter only up to a constant. One unit holds that of class 1 less that of class 0.
        is_one = len(state["head/bias"]) == 1
        kernel, bias = (
            np.diff(x) if is_one else x - x.mean(-1, keepdims=True) for x in (kernel, bias)
        )
        counts, means, _ = start.taught.with_rows(found.seen.features, labels[found.kept])
        state |= {"head/trust": np.array(trust), "head/kernel": kernel, "head/bias": bias}
        state |= {"head/label_counts": counts, "head/label_means": means}
    return state


def _by_name(
    knowledge: Knowledge, x: Any, context: Any, y: Any
) -> Iterator[tuple[Name, Iterator[Part]]]:
    """The door of `adapt` and `update`: each name, with its rows in checked parts."""
    table, names, index = knowledge.table, *read_names(context)
    if y is not None and is_data_set(x):
        raise ValueError(
            f"A data set brings its own labels, so `y` must be None. Received: {y=!r:.60}"
        )
    y = None if y is None else _labels(knowledge, as_arrays(y))

    def parts(x: Any, y: np.ndarray | None) -> Iterator[Part]:
        for rows, targets in read_parts(table, x, y):
            finite = finite_rows(rows)
            labels = np.full(len(finite), NO_CLASS)
            if y is not None or (targets is not None and _has_classes(knowledge)):
                labels = _labels(knowledge, targets)
            if (lost := labels[~finite & (labels >= 0)]).size:
                raise ValueError(
                    f"{len(lost)} labelled rows of `x` hold NaN or inf, the first with the label "
                    f"{lost[0]}. Record them again, or leave them out."
                )
            rows, labels = take_rows((rows, labels), np.flatnonzero(finite))
            yield Part(rows, labels, int((~finite).sum()))

    if not index.ndim:
        yield check_named(names)[0], parts(x, y)
        return
    flat = table.contexts.check(x)
    names, index = read_names(context, count_rows((flat, y), "x, y"))
    groups = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
    for name, rows in zip(check_named(names), groups, strict=True):
        yield name, parts(*take_rows((flat, y), rows))


def _has_classes(knowledge: Knowledge) -> bool:
    return knowledge.reference is not None and len(knowledge.reference.shares) > 1


def _labels(knowledge: Knowledge, y: Any) -> np.ndarray:
    if knowledge.reference is None or not _has_classes(knowledge):
        raise ValueError(
            "`y` gives each row's class, but the model has no reference, or one without classes. "
            + _SET_REFERENCE
        )
    if not np.ndim(y):
        raise ValueError(f"`y` must hold one label per row. Received: y={y!r:.80}")
    return check_labels(y, len(knowledge.reference.shares), NO_CLASS)


def _sample_size(least: int, rows: tuple[list[Any], np.ndarray]) -> int:
    return max(rows_that_fit(rows[0]), least)


def _window_size(x: list[Any]) -> int:
    return min(WINDOW_ROWS, max(rows_that_fit(x), _LEAST_SAMPLES[0]))


def _check_any(name: Name, rows: int) -> None:
    if not rows:
        raise ValueError(f"Every row of context {name!r} in `x` holds NaN or inf, or it has none.")


def _overflow(name: Name) -> ValueError:
    return ValueError(
        f"Every row of context {name!r} in `x` lies far outside its earlier ones, or gives NaN or "
        "inf inside the network, as values that are too large to be squared do."
    )


def _check_shapes(name: Name, earlier: list[Any] | None, rows: list[Any]) -> None:
    if earlier is not None and row_shapes(earlier) != row_shapes(rows):
        raise ValueError(
            f"The rows of context {name!r} are measured together, so they must have one shape: pad "
            f"and mask them. Received: shapes {list(row_shapes(rows))} after "
            f"{list(row_shapes(earlier))}"
        )


def _with_faults(knowledge: Knowledge, report: Report, dropped: int) -> Report:
    """Faults in the call are also issued as warnings. Weak evidence is only reported."""
    faults = [f"{dropped} rows of `x` hold NaN or inf, and were left out."] * bool(dropped)
    if knowledge.reference is None:
        faults.append(
            "The model has no reference, so it adapts only to shifts that are too large to come "
            f"from the class mix. {_SET_REFERENCE}"
        )
    for fault in faults:
        warnings.warn(fault, stacklevel=4)
    return dataclasses.replace(report, warnings=(*faults, *report.warnings))

"""Measures the reference on the training data."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import tree

from keras_sbn.adaptation.forward_pass import Passes
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.matching import Aim
from keras_sbn.adaptation.measuring import by_context
from keras_sbn.adaptation.reference import Reference, contrast
from keras_sbn.ops.moments import Moments
from keras_sbn.runtime import processes
from keras_sbn.runtime.host import take_rows
from keras_sbn.statistics.labels import (
    NO_CLASS,
    count_classes,
    look_like_logits,
    loss_kind,
    probabilities,
    read_classes,
)
from keras_sbn.statistics.rows import Batch, Reader

# The contrasts are measured on this many batches, and in each on this many of its classes.
_TRIALS = 4
_TRIAL_CLASSES = 3
_LEAST_TRIAL_ROWS = 8
# What one class is taken to have of the contrast of all, if no class has enough rows to tell.
_ONE_CLASS_CONTRAST = 0.6


def take_reference(knowledge: Knowledge, read: Reader, loss: Any, most_rows: int) -> None:
    if (
        reference := measure_reference(knowledge.passes, by_context(read(), most_rows), loss)
    ) is None:
        raise ValueError("`x` must hold a row without NaN or inf. Received: none")
    knowledge.reference = reference


def measure_reference(passes: Passes, batches: Iterable[Batch], loss: Any) -> Reference | None:
    """The moments of the normalized values by class, each row under its own context.

    None if no row gives finite values.
    """
    trials: list[Batch] = []

    def measure() -> _Sums:
        sums = _Sums(loss_kind(loss))
        for batch in batches:
            labels = sums.add(passes, batch)
            trials.append(batch._replace(y=labels))
            trials.sort(key=lambda trial: -len(trial.ids))
            del trials[_TRIALS:]
        return sums

    parts = processes.gather(measure)

    def total(name: str) -> np.ndarray:
        return functools.reduce(np.add, (getattr(part, name) for part in parts))

    rows, moments = total("rows"), total("moments")
    if not np.any(moments):
        return None
    # The last entry has the rows without a class. If there are any, the targets are not classes.
    if rows[-1]:
        rows, moments = rows.sum(keepdims=True), moments.sum(axis=1, keepdims=True)
    else:
        rows, moments = rows[:-1], moments[:, :-1]
    # A class that training lacks is taken to look like all rows.
    np.copyto(moments, moments.sum(axis=1, keepdims=True), where=moments[0] == 0)
    mean, square = moments[1:] / moments[0].clip(min=1)
    freedom, *squares = total("scatter")
    measured, variances = total("variances")
    reference = Reference(
        shares=rows / rows.sum(),
        mean=mean.astype("float32"),
        variance=(square - mean**2).clip(min=0).astype("float32"),
        scatter=np.where(freedom > 0, squares / freedom.clip(min=1), 1).astype("float32"),
        usual_variance=(variances / measured).astype("float32"),
        contrasts=np.zeros(2),
        from_logits=any(part.from_logits for part in parts),
    )
    if len(rows) == 1:
        return reference
    contrasts = processes.gather(lambda: _measure_contrasts(passes, reference, trials))
    return reference._replace(contrasts=np.mean(contrasts, axis=0))


def _measure_contrasts(passes: Passes, reference: Reference, trials: list[Batch]) -> list[float]:
    aim = Aim(*reference.moments(reference.shares))

    def measure(rows: Batch) -> float:
        result = passes.run(rows.x, rows.ids[0], passes.stored(rows.ids[0]), aim)
        return contrast(probabilities(result.outputs, reference.from_logits))

    singles = []
    for i, trial in enumerate(trials):
        labels, counts = np.unique(trial.y[trial.y >= 0], return_counts=True)
        # Each trial takes the next classes, and a lone one takes all that the others would have.
        many = _TRIAL_CLASSES * _TRIALS // len(trials)
        for label in np.roll(labels[counts >= _LEAST_TRIAL_ROWS], -i * many)[:many]:
            singles.append(measure(take_rows(trial, np.flatnonzero(trial.y == label))))
    mixed = float(np.mean([measure(trial) for trial in trials]))
    return [mixed, float(np.mean(singles)) if singles else _ONE_CLASS_CONTRAST * mixed]


class _Sums:
    """What the reference is made from, in a form that adds up over batches and processes.

    Attributes:
        rows: The number of rows by class.
        moments: By class and channel: the number of values, their sum, and that of their squares.
        scatter: By channel: the degrees of freedom, and the two sums of squares within classes.
        variances: By channel: the number of rows, and the sum of their contexts' variances.
    """

    def __init__(self, loss_kind: str | None) -> None:
        self._loss_kind = loss_kind
        self.rows: Any = 0
        self.moments: Any = 0
        self.scatter: Any = 0
        self.variances: Any = 0
        self.from_logits = False

    def add(self, passes: Passes, batch: Batch) -> np.ndarray:
        """Takes rows of one context. Returns their classes."""
        result = passes.run(batch.x, batch.ids[0], passes.stored(batch.ids[0]))
        size, channels = count_classes(result.outputs), len(passes.epsilon)
        labels = np.full(len(batch.ids), NO_CLASS)
        if batch.y is not None and (self._loss_kind != "numbers" or _is_wide(batch.y)):
            labels = read_classes(batch.y, result.outputs)
        # Under a loss for labels, a row without one is ignored by the loss, and so here.
        kept = (labels >= 0) | (size == 1 or batch.y is None or self._loss_kind != "labels")
        if not np.ndim(self.rows):
            self.rows, self.scatter = np.zeros(size + 1), np.zeros((3, channels))
            self.moments = np.zeros((3, size + 1, channels))
        self.from_logits |= look_like_logits(result.outputs)
        np.add.at(self.rows, labels[kept], 1)
        mean, variance = result.statistics.astype("float64")
        self.variances += len(labels) * np.stack([np.ones_like(variance), variance])
        for calls, columns in zip(result.samples, passes.columns, strict=True):
            for samples in calls[:1]:
                z = _normalized(samples, mean[columns], variance[columns] + passes.epsilon[columns])
                # A layer may see several rows for each of the model's, as in `TimeDistributed`.
                owners = np.arange(len(z.mean)) * len(labels) // len(z.mean)
                sound = kept[owners] & np.isfinite(z.mean + z.variance).all(axis=1)
                sound &= z.count.any(axis=1)
                for label in np.unique(labels[owners][sound]):
                    self._add_class(label, columns, take_rows(z, sound & (labels[owners] == label)))
        return labels

    def _add_class(self, label: int, columns: slice, z: Moments) -> None:
        values = np.stack([np.ones_like(z.mean), z.mean, z.mean**2 + z.variance])
        self.moments[:, label, columns] += (z.count * values).sum(axis=1)
        rows, offsets = len(z.mean), (z.mean - z.mean.mean(axis=0)) ** 2
        self.scatter[0, columns] += rows - 1
        self.scatter[1, columns] += offsets.sum(axis=0)
        # Near 1, a deviation changes by half of what its square does.
        self.scatter[2, columns] += rows * (offsets + z.variance).var(axis=0) / 4


def _is_wide(y: Any) -> bool:
    return tree.flatten(y)[0].shape[1:] not in [(), (1,)]


def _normalized(samples: Moments, mean: np.ndarray, spread: np.ndarray) -> Moments:
    spread = np.where(spread > 0, spread, 1)
    return Moments(
        samples.count, (samples.mean - mean) / np.sqrt(spread), samples.variance / spread
    )

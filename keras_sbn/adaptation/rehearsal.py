"""Tries `adapt` on training contexts, whose labels are known, to see how bold it may be."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_sbn.adaptation.classifier import Head, Taught
from keras_sbn.adaptation.estimator import Estimator, Start
from keras_sbn.adaptation.forward_pass import Passes
from keras_sbn.adaptation.reference import Reference
from keras_sbn.runtime.host import take_rows
from keras_sbn.statistics.rows import Batch

TRIALS = 6
# This share of a trial's rows is drawn from one class, and the rest from all.
_SKEW = 0.8
# The mean loss of accuracy that still counts as none.
_TOLERANCE = 0.01
# Contexts are far if pooling costs them this share of their lead over guessing, and near at half.
_LOST = 0.5


def rehearse(
    passes: Passes, reference: Reference, trials: Sequence[Batch], pooled: int
) -> tuple[float, float]:
    """The `farness`, and the boldest setting at which rows of mostly one class cost no accuracy.

    The network has learnt these rows, so a rehearsal shows losses but hardly ever gains. That is
    why it takes the boldest setting that does not lose, and not the one that scores best.
    """
    start, random = Start(pooled, passes.stored(pooled)), np.random.default_rng(0)
    if reference.classes is not None:
        centres = reference.classes.centres
        start = start._replace(taught=Taught(np.zeros(len(centres)), 0 * centres))
    estimator = Estimator(passes, reference, reference.pass_rows)

    def accuracy(trial: Batch, start: Start, head: Head | None = None) -> float:
        return float(np.mean(estimator.logits(trial.x, start, head).argmax(axis=1) == trial.y))

    unadapted = np.mean([accuracy(trial, start) for trial in trials])
    own = np.mean([accuracy(t, Start(t.ids[0], passes.stored(t.ids[0]))) for t in trials])
    lost = (own - unadapted) / max(own - reference.shares.max(), _LOST / 2)
    farness = float(np.interp(lost * reference.steadiness**2, (_LOST / 2, _LOST), (0, 1)))
    skewed = [_skewed(trial, turn, random) for turn, trial in enumerate(trials)]
    for boldness in 1.0, 0.5:
        setting = reference._replace(boldness=boldness, farness=farness)
        bold, adapted = Estimator(passes, setting, reference.pass_rows), []
        for trial, rows in zip(trials, skewed, strict=True):
            if found := bold.estimate(rows, np.full(len(trial.y), -1), start):
                moved = start._replace(statistics=found.statistics)
                adapted.append(accuracy(trial, moved, found.head))
        if not adapted or np.mean(adapted) >= unadapted - _TOLERANCE:
            return farness, boldness
    return farness, 0.0


def _skewed(trial: Batch, turn: int, random: np.random.Generator) -> list[Any]:
    """The classes take turns, and the rarest comes first, since it has the most to lose."""
    classes, counts = np.unique(trial.y, return_counts=True)
    is_chosen, rows = trial.y == classes[np.argsort(counts)[turn % len(classes)]], len(trial.y)
    chances = _SKEW * is_chosen / is_chosen.sum() + (1 - _SKEW) / rows
    return take_rows(trial.x, random.choice(rows, rows, p=chances))

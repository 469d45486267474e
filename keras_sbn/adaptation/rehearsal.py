"""Tries `adapt` on training contexts, whose labels are known, to see how bold it may be."""

from collections.abc import Sequence

import numpy as np

from keras_sbn.adaptation.classifier import Taught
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


def rehearse(passes: Passes, reference: Reference, trials: Sequence[Batch], start: Start) -> float:
    """The boldest setting at which rows of mostly one class, without labels, cost no accuracy.

    The network has learnt these rows, so a rehearsal shows losses but hardly ever gains. That is
    why it takes the boldest setting that does not lose, and not the one that scores best.
    """
    if reference.classes is not None:
        centres = reference.classes.centres
        start = start._replace(taught=Taught(np.zeros(len(centres)), 0 * centres))
    random, size = np.random.default_rng(0), reference.pass_rows
    unadapted, given = [], []
    for i, (x, y, _) in enumerate(trials):
        logits = Estimator(passes, reference, size).logits(x, start)
        unadapted.append(np.mean(logits.argmax(axis=1) == y))
        # The classes take turns, and the rarest comes first, since it has the most to lose.
        classes, counts = np.unique(y, return_counts=True)
        is_chosen = y == classes[np.argsort(counts)[i % len(classes)]]
        chances = _SKEW * is_chosen / is_chosen.sum() + (1 - _SKEW) / len(y)
        given.append(take_rows(x, random.choice(len(y), len(y), p=chances)))

    for boldness in 1.0, 0.5:
        estimator, adapted = Estimator(passes, reference._replace(boldness=boldness), size), []
        for (x, y, _), rows in zip(trials, given, strict=True):
            if found := estimator.estimate(rows, np.full(len(y), -1), start):
                logits = estimator.logits(
                    x, start._replace(statistics=found.statistics), found.head
                )
                adapted.append(np.mean(logits.argmax(axis=1) == y))
        if not adapted or np.mean(adapted) >= np.mean(unadapted) - _TOLERANCE:
            return boldness
    return 0.0

"""Finds a context's statistics from its rows, with caution in proportion to the evidence.

A layer's input can differ from training because of the context, or because the rows hold other
classes. `matching` moves each channel by the share of the difference that is likely to be the
context's. This module says how noisy the rows' evidence is, in four passes:

1. Under the rows' own statistics, the contrast of the outputs shows whether they hold many classes.
2. Without adapting, the predictions give a first class mix, unless the rows lie too far off.
3. With that mix or training's, and caution to match, the predictions give a better one.
4. With that mix, and caution for its distance from the training mix, come the statistics.

Layers not trained by context then keep whichever of three step sizes predicts most surely.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_sbn.adaptation import mixing
from keras_sbn.adaptation.forward_pass import Passes, Result
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.adaptation.matching import Aim
from keras_sbn.adaptation.reference import Reference, contrast
from keras_sbn.runtime.host import count_rows, take_rows
from keras_sbn.statistics.labels import probabilities

# Noise is a squared shift in standard deviations. Even a long recording has this much, since the
# next one from its context will differ from it.
_LEAST_NOISE = 0.05
# Before the mix is known, its skew is taken to be at least the first of these for rows that look
# diverse, and the second for rows that look alike.
_ASSUMED_SKEWS = (0.2, 1.5)
# A shift counts as unusually large beyond so many times the noise, for the same two cases.
_MARGINS = (1.0, 16.0)
# Rows that look alike count as no more than this many independent ones.
_ALIKE_ROWS = 4
# The share of the classes' spread in the mean that a wrong mix turns into an error of the scale.
_SCALE_COUPLING = 0.1
# For outputs without classes, this share of the rows' scatter stands in for the skew.
_CLASSLESS_SKEW = 0.05
_NOISE_WITHOUT_REFERENCE = 0.25
_SMALLER_STEP = 0.3
# A row with this many times the energy of the median one would decide the statistics alone.
_OUTLIER = 100
_FEW_ROWS = 16


class Estimate(NamedTuple):
    statistics: np.ndarray
    rows: int  # not counting outliers
    mix: np.ndarray | None
    classes: np.ndarray  # as predicted, for every row given
    passes: int
    cautions: list[str]
    next_start: np.ndarray  # where a stream's next estimate should set out from


def estimate(
    knowledge: Knowledge, x: Any, own: int, start: np.ndarray, labels: np.ndarray | None = None
) -> Estimate:
    """Statistics for the rows `x`, setting out from `start`, with the gamma and beta of `own`."""
    passes, reference, cautions = knowledge.passes, knowledge.reference, []
    runs = 0

    def run(aim: Aim | None) -> Result:
        nonlocal runs
        runs += 1
        return passes.run(x, own, start, aim)

    plain = Aim(0.0, 1.0) if reference is None else Aim(*reference.moments(reference.shares))
    result = run(plain)
    predicted = np.zeros(count_rows(x, "x"), int)
    kept = np.flatnonzero(~_outliers(passes, result, start, len(predicted)))
    if len(kept) < len(predicted):
        cautions.append(
            f"{len(predicted) - len(kept)} rows lie far outside the rest, and were left out."
        )
        x, labels = take_rows((x, labels), kept)
        result = run(plain)
    rows = len(kept)
    if rows < _FEW_ROWS:
        cautions.append(f"With only {rows} rows, the statistics move less than they might.")

    if reference is None or len(reference.shares) == 1:
        noise, usual = np.full((2, 1), _NOISE_WITHOUT_REFERENCE + 1 / rows), start[1]
        if reference is not None:
            noise = reference.scatter * (_CLASSLESS_SKEW + 1 / rows)
            usual = reference.usual_variance
        limits = 2 * _MARGINS[0], _LEAST_NOISE, usual
        result = run(Aim(plain.mean, plain.variance, 1.0, noise[0], noise[1], *limits))
        return Estimate(result.statistics, rows, None, predicted, runs, cautions, start)

    def guesses(result: Result) -> np.ndarray:
        found = probabilities(result.outputs, reference.from_logits)
        return np.where(np.isfinite(found), found, 1 / found.shape[1])

    shares, caution = reference.shares, _Caution(passes, reference, rows)
    unadapted = None
    if labels is None:
        unadapted = run(None)
        before, matched = guesses(unadapted), guesses(result)
        diversity = mixing.diversity(contrast(matched), *reference.contrasts)
        shift = caution.first_shift(start, result.statistics)
        trust = mixing.trust(before, matched, shift)
        mix = before.mean(axis=0)
        skew = max(
            float(np.interp(diversity, (0, 1), _ASSUMED_SKEWS[::-1])),
            trust * mixing.skew(mix, shares),
        )
        assumed = shares + trust * (mixing.believed(mix, shares) - shares)
        mix = guesses(run(caution.aim(assumed, skew, diversity))).mean(axis=0)
        skew, assumed = mixing.skew(mix, shares), mixing.believed(mix, shares)
    else:
        mix = assumed = np.bincount(labels, minlength=len(shares)) / rows
        skew = mixing.skew(mix, shares)
        diversity = float(np.interp(skew, (0.2, 0.8), (1, 0)))
    aim = caution.aim(assumed, skew, diversity)
    result = run(aim)
    if diversity < 0.5 and skew > 0.3:
        cautions.append("The rows seem to hold few of the classes, so the statistics move little.")

    by_context = passes.by_channel(knowledge.by_context)
    if not by_context.all():
        partly = run(aim._replace(step=np.where(by_context, 1, _SMALLER_STEP)))
        if unadapted is None or by_context.any():
            unadapted = run(aim._replace(step=by_context))
        result = min(unadapted, partly, result, key=lambda r: mixing.doubt(guesses(r), diversity))
        if result is unadapted:
            cautions.append(
                "Adapting made the predictions less sure, so the layers that were not trained by "
                "context stay as they were."
            )
    predicted[kept] = guesses(result).argmax(axis=1)
    # What rows of all classes have shown must outlast a long run of one class.
    if diversity == 1 and skew < mixing.PREDICTION_SKEW and rows >= _FEW_ROWS:
        start = np.where(by_context, result.statistics, start)
    return Estimate(result.statistics, rows, mix, predicted, runs, cautions, start)


class _Caution:
    """How noisy the evidence of `rows` rows is, channel by channel."""

    def __init__(self, passes: Passes, reference: Reference, rows: int) -> None:
        self._passes, self._reference, self._rows = passes, reference, rows
        # A channel that told no class apart in training may do so in another context.
        spread = reference.class_spread()
        by_layer = np.stack([spread[:, columns].mean(axis=1) for columns in passes.columns], axis=1)
        self._spread = (spread + np.repeat(by_layer, passes.widths, axis=1)) / 2
        self._spread[1] += _SCALE_COUPLING * self._spread[0]

    def first_shift(self, start: np.ndarray, found: np.ndarray) -> float:
        """The mean squared shift of the first layer's input, in a context's deviations."""
        usual = np.minimum(start[1], self._reference.usual_variance) + self._passes.epsilon
        shifts = (found[0] - start[0]) ** 2 / np.maximum(usual, found[1]).clip(1e-12)
        return float(shifts[self._passes.columns[0]].mean())

    def aim(self, mix: np.ndarray, skew: float, diversity: float) -> Aim:
        sampling = max(1 / self._rows, (1 - diversity) ** 2 / _ALIKE_ROWS)
        noise = skew * self._spread + sampling * self._reference.scatter
        margin = np.interp(diversity, (0, 1), _MARGINS[::-1])
        usual = self._reference.usual_variance
        mean, variance = self._reference.moments(mix)
        return Aim(mean, variance, 1.0, noise[0], noise[1], margin, _LEAST_NOISE, usual)


def _outliers(passes: Passes, result: Result, start: np.ndarray, rows: int) -> np.ndarray:
    """The rows that dwarf the others in some layer. Most rows never are."""
    found = np.zeros(rows, bool)
    spread = start[1] + passes.epsilon
    for calls, columns in zip(result.samples, passes.columns, strict=True):
        for count, mean, variance in calls[:1]:
            with np.errstate(all="ignore"):
                energy = ((mean - start[0, columns]) ** 2 + variance) / spread[columns].clip(1e-12)
                energy = np.where(count.any(axis=1), energy.mean(axis=1), 0)
            if 2 * np.isfinite(energy).sum() <= len(energy):
                raise ValueError(
                    "Most rows of `x` give NaN or inf inside the network. Either their values are "
                    "too large to be squared, or its weights have diverged."
                )
            energy = np.nan_to_num(energy, nan=np.inf, posinf=np.inf)
            large = np.flatnonzero(energy > _OUTLIER * max(np.median(energy), 1))
            found[large * rows // len(energy)] = True
    return found if 2 * found.sum() < rows else np.zeros(rows, bool)

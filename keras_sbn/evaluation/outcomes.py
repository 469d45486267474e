"""Each method's score in each context, and how far a difference can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ACCURACY = "accuracy, %"


class Gain(NamedTuple):
    """A difference of two methods' means, and two standard errors of it."""

    points: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return self.points > self.noise * (1 + 1e-9)  # With few rows, ties are common.


@dataclass(frozen=True)
class Outcomes:
    """The scores of one comparison.

    Attributes:
        scores: For each method, `(seeds, contexts)`, with NaN where there is no score.
        names: The contexts' names.
        score_name: What the scores measure.
        row_variances: Given two methods, the variance that sampling the rows gives their
            difference in each context. It is None where whole contexts were held out: there the
            question is about the next context, so the contexts themselves are the sample.
        complaint: Why some context has no score, in the scorer's words.
    """

    scores: dict[str, np.ndarray]
    names: tuple[str, ...]
    score_name: str
    row_variances: Callable[[str, str], np.ndarray] | None = None
    complaint: str = ""

    def by_context(self, method: str) -> np.ndarray:
        """The mean over the seeds."""
        return known_mean(self.scores[method], axis=0)

    def by_seed(self, method: str) -> np.ndarray:
        """Each seed's mean over the contexts."""
        return known_mean(self.scores[method], axis=1)

    def differences(self, method: str, base: str) -> np.ndarray:
        """`method` less `base` in each context. What float32 rounding can cause counts as 0."""
        found = known_mean(self.scores[method] - self.scores[base], axis=0)
        return np.where(np.abs(found) < 1e-6 * np.abs(self.by_context(base)), 0, found)

    def gain(self, method: str, base: str) -> Gain:
        differences = self.differences(method, base)
        scored = ~np.isnan(differences)
        if method == base or not scored.any():
            return Gain(*[0.0 if method == base else np.nan] * 2)
        over_seeds = _standard_error(self.by_seed(method) - self.by_seed(base))
        if self.row_variances is None:
            # Contexts share their split's model, so its luck does not show in their differences.
            error = _standard_error(differences)
            error = over_seeds if over_seeds > error else error
        else:
            # A few seeds can agree by chance, so the error from sampling the rows is the floor.
            over_rows = np.sqrt(self.row_variances(method, base)[scored].sum()) / scored.sum()
            error = np.fmax(over_rows, over_seeds)
        return Gain(float(differences[scored].mean()), 2 * float(error))

    def is_complete(self, method: str) -> bool:
        """Whether `method` has a score wherever another method has one."""
        scored = np.any([~np.isnan(scores) for scores in self.scores.values()], axis=0)
        return not np.isnan(self.scores[method][scored]).any()

    def harmed(self, method: str) -> tuple[int, int]:
        """How many contexts score below BN, and how many were scored."""
        differences = self.differences(method, "bn")
        return int(np.sum(differences < 0)), int(np.sum(~np.isnan(differences)))

    def amount(self, difference: float) -> str:
        """The size of a difference, in words."""
        unit = " points" if self.score_name == ACCURACY else ""
        return f"{abs(difference):.{self._decimals}f}{unit}"

    def describe(self, gain: Gain) -> str:
        return f"{self.amount(gain.points)} (noise {gain.noise:.{self._decimals}f})"

    @property
    def _decimals(self) -> int:
        return decimals(self.score_name, float(known_mean(self.by_context("bn"))))


def known_mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """`np.nanmean`, without its warning where nothing is known."""
    counts = np.sum(~np.isnan(values), axis=axis)
    return np.where(counts > 0, np.nansum(values, axis=axis) / np.maximum(counts, 1), np.nan)


def deviation(values: np.ndarray) -> float:
    """The standard deviation of the known values, or NaN if there are fewer than two."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def decimals(score_name: str, typical: float) -> int:
    """One decimal for percentages, and otherwise enough for three digits of a typical score."""
    if score_name == ACCURACY:
        return 1
    return max(0, 3 - int(np.ceil(np.log10(abs(typical))))) if abs(typical) > 0 else 3


def _standard_error(values: np.ndarray) -> float:
    return deviation(values) / np.sqrt(np.count_nonzero(~np.isnan(values)) or 1)

"""Which held-out rows each method got right, and what follows from that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

METHODS = ("bn", "bn+prior", "sbn", "sbn-affine", "sbn-unknown")


class Gain(NamedTuple):
    """A difference of two methods' means in points, and two standard errors of it."""

    points: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return self.points > self.noise

    def __str__(self) -> str:
        return f"{abs(self.points):.1f} points (noise {self.noise:.1f})"


@dataclass(frozen=True)
class Outcomes:
    """`right[method]` is `(seeds, rows)`: 100 or 0 where that seed held the row out, else NaN."""

    right: dict[str, np.ndarray]
    contexts: np.ndarray
    names: tuple[str, ...]

    def by_context(self, method: str) -> np.ndarray:
        """Accuracy over all seeds; NaN for a context that was never held out."""
        return self._context_means(_known_mean(self.right[method], axis=0))

    def by_seed(self, method: str) -> np.ndarray:
        """Each seed's mean over the contexts."""
        return np.array([np.nanmean(self._context_means(row)) for row in self.right[method]])

    def gain(self, method: str, base: str) -> Gain:
        differences = _known_mean(self.right[method] - self.right[base], axis=0)
        means = self._context_means(differences)
        # A few seeds can agree by chance, so the error from sampling the rows is the floor.
        scored = np.bincount(self.contexts, ~np.isnan(differences)).clip(min=1)
        variances = self._context_means(differences**2) / scored
        over_rows = np.sqrt(np.nansum(variances)) / np.count_nonzero(~np.isnan(means))
        seeds = self.by_seed(method) - self.by_seed(base)
        over_seeds = seeds.std(ddof=1) / np.sqrt(len(seeds))
        return Gain(float(np.nanmean(means)), 2 * float(max(over_rows, over_seeds)))

    def _context_means(self, values: np.ndarray) -> np.ndarray:
        return np.array([_known_mean(values[self.contexts == k]) for k in range(len(self.names))])


def recommend(outcomes: Outcomes) -> tuple[str, str]:
    """The simplest method that no other clearly beats, and the reason in words."""
    gain = outcomes.gain
    control = gain("bn+prior", "bn")
    bases = ["bn", "bn+prior"] if control.points > 0 else ["bn"]
    winners = [m for m in ("sbn", "sbn-affine") if all(gain(m, base).is_clear for base in bases)]
    if winners:
        choice = winners[-1] if gain("sbn-affine", "sbn").is_clear else winners[0]
        setting = ", per_context_affine=True" if choice == "sbn-affine" else ""
        text = (
            f"Use SBN{' with per_context_affine' if setting else ''}: it gains "
            f"{gain(choice, 'bn')} over BN. `convert(model, {len(outcomes.names)}{setting})` "
            "builds it, with ids from 0 in the order of the columns."
        )
        lost = gain("bn", "sbn-unknown")
        if lost.is_clear:
            text += f" Give the context at inference too: without it plain SBN is {lost} below BN."
        return choice, text
    if control.is_clear:
        return "bn+prior", (
            "Keep BN. If the context is truly known at inference, apply its label frequencies to "
            f"BN's predictions: that gains {control}, and no SBN clearly beats it."
        )
    best = max(("sbn", "sbn-affine"), key=lambda method: gain(method, "bn").points)
    base = "bn+prior" if gain(best, "bn").is_clear else "bn"
    found = gain(best, base)
    return "bn", (
        f"Keep BN: no gain exceeds the noise. The best SBN, {best}, is {found} "
        f"{'above' if found.points > 0 else 'below'} {base}."
    )


def _known_mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """`np.nanmean`, without its warning where nothing is known."""
    counts = np.sum(~np.isnan(values), axis=axis)
    return np.where(counts > 0, np.nansum(values, axis=axis) / np.maximum(counts, 1), np.nan)

"""Which rows `max_train` and `max_test` keep."""

import numpy as np


def choose_rows(y: np.ndarray, context: np.ndarray, limit: int | None) -> np.ndarray:
    """Up to `limit` of the rows whose class is not -1: the first, or a sample if those are unfair.

    The sample is always the same, holds each class in its share, and is in a shuffled order.
    """
    rows = np.flatnonzero(y >= 0)
    if limit is None or limit >= len(rows) or all(_is_fair(i[rows], limit) for i in (y, context)):
        return rows[:limit]
    rows = np.random.default_rng(0).permutation(rows)
    return rows[interleave(y[rows], offset=0)[:limit]]


def interleave(groups: np.ndarray, offset: float) -> np.ndarray:
    """An order in which every prefix holds each group in its share.

    A group's k-th row comes when `(k + offset) / its size` of all rows have. With an `offset` of 0
    every group has a row before any has two.
    """
    counts, grouped = np.bincount(groups), np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups))
    ranks[grouped] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.argsort((ranks + offset) / counts[groups], kind="stable")


def _is_fair(ids: np.ndarray, limit: int) -> bool:
    """Whether the first `limit` lack no id, and have each within four deviations of its share."""
    _, ids, totals = np.unique(ids, return_inverse=True, return_counts=True)
    counts, shares = np.bincount(ids[:limit], minlength=len(totals)), totals / len(ids)
    deviations = np.sqrt(limit * shares * (1 - shares) * (1 - limit / len(ids)))
    return bool(counts.all() and (abs(counts - limit * shares) <= 4 * deviations).all())

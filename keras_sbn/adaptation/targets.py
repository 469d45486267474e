"""How far the training contexts differ in their targets, beyond what chance would give."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import tree

from keras_sbn.contexts.table import Table
from keras_sbn.statistics.labels import loss_kind
from keras_sbn.statistics.rows import Batch

# If more of a target's variance than this lies between contexts, they differ in its level.
_MOST_BETWEEN = 0.1


def class_steadiness(counts: np.ndarray) -> float:
    """1 less the summed deviations of the classes' shares. `counts` are by context and class."""
    rows = counts.sum(axis=1)
    shares = counts.sum(axis=0) / rows.sum()
    between = _between(counts / rows[:, None], rows, shares * (1 - shares))
    return max(1 - float(np.sqrt(between).sum()), 0.0)


def check_levels(table: Table, batches: Iterable[Batch], loss: Any) -> bool:
    """Whether a regression's mean target is alike in all contexts. If not, it may have to refuse.

    Normalizing each context removes what sets it apart, and so its level of the target too.
    """
    sums: dict[int, np.ndarray] = {}
    for _, y, ids in batches:
        if not (numbers := [x for x in tree.flatten(y) if _are_numbers(x, loss)]):
            return True
        values = np.hstack([_by_row(x.astype("float64")) for x in numbers])
        powers = np.stack([np.ones_like(values), values, values**2], axis=1)
        for k in np.unique(ids).tolist():
            sums[k] = sums.get(k, 0) + np.nansum(powers[ids == k], axis=0)
    if len(sums) < 2:
        return True
    rows, first, second = np.stack(list(sums.values()), axis=1)
    within = (second - first**2 / rows).sum(axis=0) / max(rows[:, 0].sum() - len(sums), 1)
    between = _between(first / rows, rows[:, 0], within)
    share = np.max(between / (between + within).clip(min=1e-30))
    if share > _MOST_BETWEEN and not all(x.per_context_affine for x in table.contexts.layers):
        raise ValueError(
            f"The contexts differ in their mean target: {share:.0%} of the variance of `y` lies "
            "between them. Normalizing each context would remove that level, and the predictions "
            "with it. Subtract each context's baseline from `y`, give the known contexts their own "
            "level with `per_context_affine=True`, or keep the network as it is."
        )
    return share <= _MOST_BETWEEN


def _are_numbers(y: np.ndarray | None, loss: Any) -> bool:
    """Whether these targets are quantities, and not labels or the probabilities of labels."""
    if y is None or y.dtype.kind not in "iuf" or loss_kind(loss) == "labels":
        return False
    if np.isin(y, (0, 1)).all() or (y.ndim > 1 and np.allclose(y.sum(axis=-1), 1, atol=0.01)):
        return False
    return loss_kind(loss) == "numbers" or bool((y % 1).any())


def _by_row(y: np.ndarray) -> np.ndarray:
    """`(rows, targets)`, averaged over the steps of a sequence or the pixels of an image."""
    return y.reshape(len(y), -1, y.shape[-1] if y.ndim > 1 else 1).mean(axis=1)


def _between(means: np.ndarray, rows: np.ndarray, within: np.ndarray) -> np.ndarray:
    """The variance of the contexts' `means`, less that of chance and twice its standard error."""
    if len(means) < 2:
        return 0 * within
    chance = within * np.mean(1 / rows) * (1 + 2 * np.sqrt(2 / (len(means) - 1)))
    return (means.var(axis=0, ddof=1) - chance).clip(min=0)

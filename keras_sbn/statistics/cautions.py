"""Warnings for the cases in which plainly measured statistics mislead."""

import warnings
from typing import Any

import numpy as np

from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.statistics.population import Norm, Population

# Fewer rows than this seldom hold every class in its share.
FEW_ROWS = 20
_LISTED = 8


def warn_of_rows(
    populations: dict[Norm, Population], argument: str, names: dict[int, Any] | None = None
) -> None:
    """Reports rows that were left out, and contexts with too few. `names` stand for the ids."""

    def contexts(where: np.ndarray) -> str:
        ids = np.flatnonzero(where).tolist()
        return _list(ids if names is None else [names.get(k) for k in ids])

    def left_out(population: Population) -> int:
        total = population.rows_not_finite.sum()
        # A named row is fed again under the pooled id.
        named = population.rows_not_finite[list(names)].sum() if names else 0
        return round(max(named, total - named))

    if skipped := max(map(left_out, populations.values())):
        warnings.warn(
            f"{skipped} rows of `{argument}` hold or lead to NaN or inf, and were left out.",
            stacklevel=4,
        )
    for layer, population in populations.items():
        least = getattr(layer, "min_samples", 0)
        if (few := (population.values > 0) & (population.values < least)).any():
            warnings.warn(
                f"In layer '{layer.name}', contexts {contexts(few)} have fewer than min_samples="
                f"{least} values per channel in `{argument}`, so their variance is unreliable.",
                stacklevel=4,
            )
            break
    for layer, population in populations.items():
        if (few := (population.rows > 0) & (population.rows < FEW_ROWS)).any():
            is_sbn = isinstance(layer, SupervisedBatchNormalization)
            warnings.warn(
                f"`{argument}` holds fewer than {FEW_ROWS} rows"
                f"{f' of contexts {contexts(few)}' if is_sbn else ''}. Statistics from so few "
                "depend on their classes, and can do far worse than the old ones. Pass more rows, "
                "or use `keras_sbn.ContextModel.adapt`, which allows for that.",
                stacklevel=4,
            )
            break


def _list(items: list[Any]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return f"{items[:_LISTED]}{more}"

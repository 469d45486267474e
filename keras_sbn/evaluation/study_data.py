"""The rows that `compare` works on: checked and numbered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_sbn.contexts.names import Name, check_named, read_names
from keras_sbn.runtime.host import count_rows, take_rows, to_host
from keras_sbn.statistics.labels import NO_CLASS, check_labels, read_classes
from keras_sbn.statistics.rows import finite_rows


@dataclass(frozen=True)
class StudyData:
    """The rows of a comparison.

    Attributes:
        x, y: As the model takes them.
        targets: As scikit-learn takes them: each row's class, or its values in a regression.
        contexts: Each row's context, as an index into `names`.
        groups: Each row's context, as it was given.
        num_classes: 1 in a regression.
    """

    x: Any
    y: np.ndarray
    targets: np.ndarray
    contexts: np.ndarray
    groups: np.ndarray
    num_classes: int
    names: tuple[str, ...]

    @property
    def is_classification(self) -> bool:
        return self.num_classes > 1

    @property
    def labels(self) -> np.ndarray:
        """Each row's class. A regression has only class 0."""
        return self.targets if self.is_classification else np.zeros(len(self.y), int)

    def counts(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """How many of `rows` have each context and class: `(contexts, classes)`."""
        table = np.zeros((len(self.names), self.num_classes))
        np.add.at(table, (self.contexts[rows], self.labels[rows]), 1)
        return table

    def inputs(self, rows: np.ndarray) -> Any:
        return take_rows(self.x, rows)


def read_data(
    x: Any,
    y: Any,
    contexts: Any,
    names: Sequence[str] | None,
    num_outputs: int,
    *,
    may_regress: bool = False,
    soft_labels: bool = True,
) -> StudyData:
    """Raises unless the arguments describe one task with several contexts.

    With `may_regress`, a `y` that holds no classes but matches the outputs is a regression. With
    `soft_labels`, any rows that sum to 1 count as one-hot.
    """
    if not all(len(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(x)):
        raise TypeError(
            "`x` must be an array, or a list or dict of arrays, because its rows are split. "
            f"Received: a {type(x).__name__}"
        )
    x, y = keras.tree.map_structure(to_host, x), to_host(y)
    found, index = read_names(contexts, count_rows((x, y), "x, y"), "contexts")
    given = check_named(found, "contexts")
    if len(given) < 2 or len(set(map(type, given))) > 1:
        raise ValueError(
            "`contexts` must hold at least two contexts, as all strings or all integers. With one, "
            f"SBN is BN. Received: {given!r:.80}"
        )
    groups = np.array(given)[index]
    values, ids = np.unique(groups, return_inverse=True)
    targets, num_classes = _read_targets(y, num_outputs, may_regress, soft_labels)
    titles = _titles(values.tolist(), names)
    return StudyData(x, y, targets, ids.astype("int32"), groups, num_classes, titles)


def check_finite(data: StudyData) -> None:
    """A single NaN would spoil a whole context's mean, so the methods could not be compared."""
    finite = finite_rows(keras.tree.flatten(data.x))
    if not finite.all():
        raise ValueError(
            "`x` must be finite when `cv` holds out contexts; fill in the missing values or leave "
            f"out their rows. Received: NaN or inf in {(~finite).sum()} of {len(finite)} rows, "
            f"first in row {finite.argmin()}"
        )


def _read_targets(
    y: np.ndarray, num_outputs: int, may_regress: bool, soft_labels: bool
) -> tuple[np.ndarray, int]:
    num_classes = max(num_outputs, 2)
    labels = read_classes(y, np.empty((0, num_outputs)))
    if NO_CLASS not in labels and (soft_labels or np.all(y % 1 == 0)):
        return labels, num_classes
    if y.dtype.kind not in "buif" or y[0].size != num_outputs:
        return check_labels(y, num_classes), num_classes
    if not np.isfinite(y).all():
        row = int(np.argwhere(~np.isfinite(y))[0, 0])
        raise ValueError(f"`y` must be finite. Received: {y[row]} in row {row}")
    if not may_regress:
        raise ValueError(
            f"`y` must hold labels from 0 to {num_classes - 1}, as integers or one-hot. For a "
            'regression, pass a scorer, such as `scoring="neg_mean_absolute_error"`.'
        )
    return (y.ravel() if num_outputs == 1 else y).astype("float64"), 1


def _titles(contexts: list[Name], names: Sequence[str] | None) -> tuple[str, ...]:
    """What the report calls each of the sorted `contexts`."""
    if names is None:
        return tuple(map(str, contexts))
    by_id: dict[Name, str] = dict(enumerate(map(str, names)))
    if isinstance(names, str) or len(set(names)) < len(names) or not by_id.keys() >= set(contexts):
        raise ValueError(
            "`context_names` must list a distinct name for each id in `contexts`, counted from 0. "
            f"Received: context_names={names!r:.80} for the contexts {contexts!r:.80}"
        )
    return tuple(by_id[k] for k in contexts)

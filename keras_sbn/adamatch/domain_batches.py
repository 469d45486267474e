"""Batches of two domains for AdaMatch."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_sbn.adamatch.views import make_view, wrap_keras_cv
from keras_sbn.arguments import check_counts
from keras_sbn.runtime.host import to_host
from keras_sbn.statistics.labels import check_labels

_MOST_CLASSES = 10**6


class DomainBatches(keras.utils.PyDataset):
    """Pairs labelled source rows with unlabelled target rows, for `AdaMatch.fit`.

    Each set is read in shuffled passes of its own, which run on across epochs. So the lengths may
    differ, every batch is full, and all rows of a set are used equally often.

    Args:
        x_source: The source's inputs.
        y_source: Their classes, as integers.
        x_target: The target's inputs, without labels. None trains on the labelled rows alone.
        labelled_target: A few more target rows with their classes, `(x, y)`.
        batch_size: Source rows in a batch.
        target_batch_size: Unlabelled rows in a batch; by default three times `batch_size`.
        labelled_target_batch_size: Rows of `labelled_target` in a batch; by default a quarter of
            `batch_size`.
        steps_per_epoch: By default, one pass over the source.
        weak: A view to make here, on the host, in place of AdaMatch's own. Use it for a function
            of NumPy batches, or a layer that the backend cannot compile.
        strong: The strong view, likewise.
        seed: Seeds the order of the rows. None draws it from NumPy's global generator.
        **kwargs: Those of `keras.utils.PyDataset`, such as `workers`.

    Example:
        ```python
        import numpy as np

        from keras_sbn import DomainBatches

        x_source, y_source, x_target = np.zeros((8, 5)), np.arange(8) % 2, np.ones((100, 5))
        inputs, labels = DomainBatches(x_source, y_source, x_target, batch_size=4)[0]
        assert inputs["labelled"].shape == (4, 5) and inputs["unlabelled"].shape == (12, 5)
        ```
    """

    def __init__(
        self,
        x_source: Any,
        y_source: Any,
        x_target: Any,
        *,
        labelled_target: tuple[Any, Any] | None = None,
        batch_size: int = 64,
        target_batch_size: int | None = None,
        labelled_target_batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        weak: Callable[[Any], Any] | None = None,
        strong: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(batch_size=batch_size)
        x_source = _check_rows("x_source", x_source)
        sizes = {
            "target_batch_size": (target_batch_size, 3 * batch_size),
            "labelled_target_batch_size": (labelled_target_batch_size, -(-batch_size // 4)),
            "steps_per_epoch": (steps_per_epoch, -(-len(x_source) // batch_size)),
        }
        chosen = {name: usual if given is None else given for name, (given, usual) in sizes.items()}
        check_counts(**chosen)
        seed = np.random.randint(2**31) if seed is None else seed
        self._steps = chosen["steps_per_epoch"]
        self._epoch = [0]  # in a list, so that `with_views` shares it
        views = {"weak": weak, "strong": strong}
        self._views = {name: wrap_keras_cv(v) for name, v in views.items() if v is not None}

        y_source = _check_labels("y_source", y_source, len(x_source))
        self._labelled = [(x_source, y_source, _Order(len(x_source), batch_size, [seed, 0]))]
        if labelled_target is not None:
            if not (isinstance(labelled_target, tuple | list) and len(labelled_target) == 2):
                raise TypeError(
                    "`labelled_target` must be a pair `(x, y)`. "
                    f"Received: a {type(labelled_target).__name__}"
                )
            x = _check_rows("labelled_target", labelled_target[0], like=x_source)
            y = _check_labels("labelled_target", labelled_target[1], len(x))
            order = _Order(len(x), chosen["labelled_target_batch_size"], [seed, 1])
            self._labelled.append((x, y, order))
        self._unlabelled = None
        if x_target is not None:
            x = _check_rows("x_target", x_target, like=x_source)
            self._unlabelled = x, _Order(len(x), chosen["target_batch_size"], [seed, 2])

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        if not 0 <= index < self._steps:
            raise IndexError(f"`index` must be from 0 to {self._steps - 1}. Received: {index}")
        step = self._epoch[0] * self._steps + index
        parts = [(x[rows], y[rows]) for x, y, order in self._labelled for rows in [order.at(step)]]
        images, labels = map(np.concatenate, zip(*parts, strict=True))
        batch = {"labelled": images}
        if self._unlabelled is not None:
            x, order = self._unlabelled
            batch["unlabelled"] = x[order.at(step)]
        for key in list(batch):
            for name, view in self._views.items():
                made = make_view(view, batch[key].astype("float32"))
                batch[f"{key}_{name}"] = np.asarray(keras.ops.convert_to_numpy(made), "float32")
        if len(parts) > 1:
            batch["from_target"] = np.arange(len(labels)) >= len(parts[0][1])
        return batch, labels

    def on_epoch_end(self) -> None:
        self._epoch[0] += 1

    def with_views(self, views: Mapping[str, Callable[[Any], Any]]) -> "DomainBatches":
        """The same batches, also making those of `views` that are not made yet."""
        other = copy.copy(self)
        other._views = {**views, **self._views}
        return other

    def check_labels(self, num_classes: int) -> None:
        """Raises if a label is beyond the classifier's outputs, which compiled code lets pass."""
        for _, y, _ in self._labelled:
            check_labels(y, num_classes, argument="DomainBatches")


def check_keys(batch: dict[str, Any]) -> None:
    """Raises on a key that AdaMatch would ignore, such as a misspelt "unlabelled"."""
    sets = ("labelled", "unlabelled")
    known = [
        *sets,
        "from_target",
        *(f"{key}_{view}" for key in sets for view in ("weak", "strong")),
    ]
    if set(batch) - set(known):
        raise ValueError(f"A batch's keys must be among {known}. Received: {list(batch)}")


class _Order:
    """An endless run of shuffled passes over `count` rows, cut into batches."""

    def __init__(self, count: int, batch_size: int, seed: list[int]) -> None:
        self.count, self.batch_size, self.seed = count, batch_size, seed
        self.passes: dict[int, np.ndarray] = {}

    def at(self, step: int) -> np.ndarray:
        start = step * self.batch_size
        numbers, places = np.divmod(np.arange(start, start + self.batch_size), self.count)
        return np.concatenate([self._pass(n)[places[numbers == n]] for n in np.unique(numbers)])

    def _pass(self, number: int) -> np.ndarray:
        order = self.passes.get(number)
        if order is None:
            order = np.random.default_rng([*self.seed, number]).permutation(self.count)
            # `fit` shuffles an epoch's batches, so it moves between a few passes.
            self.passes = {**dict(list(self.passes.items())[-3:]), number: order}
        return order


def _check_rows(name: str, x: Any, like: np.ndarray | None = None) -> np.ndarray:
    if isinstance(x, tuple | dict):
        advice = " Target labels belong in `labelled_target`." if name == "x_target" else ""
        raise TypeError(f"`{name}` must be one array. Received: a {type(x).__name__}.{advice}")
    x = to_host(x)
    if x.ndim < 2 or not len(x) or x.dtype.kind not in "buif":
        raise ValueError(
            f"`{name}` must be an array of numbers with at least one row and two axes. "
            f"Received: shape {x.shape}, dtype {x.dtype}"
        )
    if like is not None and x.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"The rows of `{name}` must have the shape of the source's, {like.shape[1:]}. "
            f"Received: {x.shape[1:]}"
        )
    if not np.isfinite([x.min(), x.max()]).all():
        row = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))[0]
        raise ValueError(f"`{name}` must be finite. Received: NaN or inf in row {row}")
    return x


def _check_labels(name: str, y: Any, count: int) -> np.ndarray:
    y = to_host(y)
    if y.shape not in [(count,), (count, 1)]:
        raise ValueError(
            f"`{name}` must hold one class, not one-hot, for each of the {count} rows. "
            f"Received: labels of shape {y.shape}"
        )
    return check_labels(y, _MOST_CLASSES, argument=name).astype("int32")

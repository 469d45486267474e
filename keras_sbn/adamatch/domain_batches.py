"""Batches of two domains for AdaMatch."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_sbn.adamatch.views import make_view, wrap_keras_cv
from keras_sbn.arguments import check_counts, check_integer
from keras_sbn.runtime.host import to_host
from keras_sbn.statistics.labels import check_labels

_MOST_CLASSES = 10**6
_PLAINLY_DIFFERENT = 20  # times as large. Sensors' gains differ by less, and units by more.


class DomainBatches(keras.utils.PyDataset):
    """Pairs labelled source rows with unlabelled target rows, for `AdaMatch.fit`.

    Each set is read in shuffled passes of its own, which run on across epochs. So the lengths may
    differ, every batch is full, and all rows of a set are used equally often. Domains of which
    one has values 20 times as large as another's are refused.

    Args:
        x_source: The source's inputs.
        y_source: Their classes, as integers or one-hot.
        x_target: The target's inputs, without labels. None trains on the labelled rows alone.
        source_contexts: With several source domains, each source row's context id. Every domain
            then has an equal part of each batch.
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
        source_contexts: Any = None,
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
        self._source = x_source, y_source
        self._domains = _split_source(source_contexts, len(x_source), batch_size, seed)
        self.source_contexts = [] if source_contexts is None else list(self._domains)
        sets = {
            "x_source" if source_contexts is None else f"source {id_}": x_source[_some(order.rows)]
            for id_, order in self._domains.items()
        }
        self._labelled_target = self._unlabelled = None
        if labelled_target is not None:
            if not (isinstance(labelled_target, tuple | list) and len(labelled_target) == 2):
                raise TypeError(
                    "`labelled_target` must be a pair `(x, y)`. "
                    f"Received: a {type(labelled_target).__name__}"
                )
            x = sets["labelled_target"] = _check_rows(
                "labelled_target", labelled_target[0], x_source
            )
            y = _check_labels("labelled_target", labelled_target[1], len(x), like=y_source)
            order = _Order(np.arange(len(x)), chosen["labelled_target_batch_size"], [seed, 1])
            self._labelled_target = x, y, order
        if x_target is not None:
            x = sets["x_target"] = _check_rows("x_target", x_target, like=x_source)
            self._unlabelled = x, _Order(np.arange(len(x)), chosen["target_batch_size"], [seed, 2])
        require_one_scale(sets)

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        if not 0 <= index < self._steps:
            raise IndexError(f"`index` must be from 0 to {self._steps - 1}. Received: {index}")
        step = self._epoch[0] * self._steps + index
        taken = [order.at(step) for order in self._domains.values()]
        images, labels = (values[np.concatenate(taken)] for values in self._source)
        ids = np.repeat(list(self._domains), [len(rows) for rows in taken]).astype("int32")
        marks: dict[str, np.ndarray] = {"context": ids}
        if self._labelled_target is not None:
            x, y, order = self._labelled_target
            rows = order.at(step)
            marks["from_target"] = np.arange(len(labels) + len(rows)) >= len(labels)
            marks["context"] = np.pad(marks["context"], (0, len(rows)))
            images, labels = np.concatenate([images, x[rows]]), np.concatenate([labels, y[rows]])
        if not self.source_contexts:
            del marks["context"]
        batch = {"labelled": images}
        if self._unlabelled is not None:
            x, order = self._unlabelled
            batch["unlabelled"] = x[order.at(step)]
        for key in list(batch):
            for name, view in self._views.items():
                made = make_view(view, batch[key].astype("float32"))
                batch[f"{key}_{name}"] = np.asarray(keras.ops.convert_to_numpy(made), "float32")
        return batch | marks, labels

    def on_epoch_end(self) -> None:
        self._epoch[0] += 1

    def with_views(self, views: Mapping[str, Callable[[Any], Any]]) -> "DomainBatches":
        """The same batches, also making those of `views` that are not made yet."""
        other = copy.copy(self)
        other._views = {**views, **self._views}
        return other

    def check_labels(self, num_classes: int) -> None:
        """Raises if a label is beyond the classifier's outputs, which compiled code lets pass."""
        check_labels(self._source[1], num_classes, argument="y_source")
        if self._labelled_target is not None:
            check_labels(self._labelled_target[1], num_classes, argument="labelled_target")


def check_keys(batch: dict[str, Any]) -> None:
    """Raises on a key that AdaMatch would ignore, such as a misspelt "unlabelled"."""
    sets = ("labelled", "unlabelled")
    known = [
        *sets,
        *("context", "from_target"),
        *(f"{key}_{view}" for key in sets for view in ("weak", "strong")),
    ]
    if set(batch) - set(known):
        raise ValueError(f"A batch's keys must be among {known}. Received: {list(batch)}")


def require_one_scale(sets: Mapping[str, Any]) -> None:
    """Refuses sets of rows in plainly different units, such as 0 to 1 beside 0 to 255."""
    sizes = {
        name: float(np.sqrt(np.mean(np.square(to_host(_some(x)), dtype="float64"))))
        for name, x in sets.items()
        if len(x) >= 4  # Fewer rows could all be quiet ones.
    }
    sizes = {name: size for name, size in sizes.items() if size}
    if sizes and max(sizes.values()) > _PLAINLY_DIFFERENT * min(sizes.values()):
        found = ", ".join(f"{size:.3g} in {name}" for name, size in sizes.items())
        raise ValueError(
            "The domains must be on one scale, since one network reads them all. Rescale them "
            f"alike. Received: values with a root mean square of {found}"
        )


def _some(rows: Any) -> Any:
    """At most 1,000, spread evenly."""
    return rows[:: len(rows) // 1000 + 1]


class _Order:
    """An endless run of shuffled passes over `rows`, cut into batches."""

    def __init__(self, rows: np.ndarray, batch_size: int, seed: list[int]) -> None:
        self.rows, self.batch_size, self.seed = rows, batch_size, seed
        self.passes: dict[int, np.ndarray] = {}

    def at(self, step: int) -> np.ndarray:
        start = step * self.batch_size
        numbers, places = np.divmod(np.arange(start, start + self.batch_size), len(self.rows))
        return np.concatenate([self._pass(n)[places[numbers == n]] for n in np.unique(numbers)])

    def _pass(self, number: int) -> np.ndarray:
        order = self.passes.get(number)
        if order is None:
            order = np.random.default_rng([*self.seed, number]).permutation(self.rows)
            # `fit` shuffles an epoch's batches, so it moves between a few passes.
            self.passes = {**dict(list(self.passes.items())[-3:]), number: order}
        return order


def _split_source(contexts: Any, count: int, batch_size: int, seed: int) -> dict[int, _Order]:
    """Each source domain's rows, and its part of a batch."""
    if contexts is None:
        return {0: _Order(np.arange(count), batch_size, [seed, 0])}
    ids = to_host(contexts)
    if ids.shape != (count,) or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise ValueError(
            f"`source_contexts` must hold an integer from 0 for each of the {count} rows. "
            f"Received: {ids.dtype} of shape {ids.shape}, starting with {ids.ravel()[:3]}"
        )
    domains = np.unique(ids).tolist()
    check_integer("batch_size", batch_size, 2 * len(domains))  # One row has no variance.
    parts = np.array_split(np.arange(batch_size), len(domains))
    return {
        id_: _Order(np.flatnonzero(ids == id_), len(part), [seed, 3, id_])
        for id_, part in zip(domains, parts, strict=True)
    }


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


def _check_labels(name: str, y: Any, count: int, like: np.ndarray | None = None) -> np.ndarray:
    """Integers as `(count,)`, and one-hot labels as they are."""
    y = to_host(y)
    if y.shape[:1] != (count,) or y.ndim > 2:
        raise ValueError(
            f"`{name}` must hold a class for each of the {count} rows. "
            f"Received: labels of shape {y.shape}"
        )
    is_one_hot = y.size > count
    classes = check_labels(y, y.shape[1] if is_one_hot else _MOST_CLASSES, argument=name)
    y = y.astype("float32") if is_one_hot else classes.astype("int32")
    if like is not None and y.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"The labels of `{name}` must be in the form of `y_source`, both integers or both "
            f"one-hot. Received: shapes {y.shape} and {like.shape}"
        )
    return y

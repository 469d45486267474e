"""The table of a model's named contexts: which name has which row, and what each row holds."""

import contextlib
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_sbn.contexts.id_input import Contexts
from keras_sbn.contexts.names import Name, read_names
from keras_sbn.contexts.resizing import resize, tables
from keras_sbn.optimizers.copying import copy_optimizer
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import all_or_nothing, assign, read_row, to_host, write_row

# What a context is: its row of each of the table's `weights`, and "rows".
State = dict[str, np.ndarray]


def table_of(model: Any) -> "Table | None":
    """The table of a model that names its contexts. None for any other."""
    return getattr(model, "context_table", None)


class Table:
    """A context's id is its row in every weight that the layers keep per context.

    Attributes:
        network: The model that takes the ids, and `contexts` says where.
        layers: Those with weights per context, by the prefix of their keys in a `State`.
        names: By id. The pooled context and the spare rows have None.
        rows: By id, how many rows of data the statistics were measured on. A name with 0 has never
            been measured, and follows the pooled context through training.
        is_fitting: Whether `fit` is running, whose compiled step needs the weights' shapes to stay.
        on_change: Is called with the name of each context that was written, removed or measured.
        settle: Call it before reading the weights: during `fit`, statistics are measured on demand.
    """

    def __init__(
        self, network: keras.Model, contexts: Contexts, names: Sequence[Name | None], pooled: int
    ) -> None:
        self.network, self.contexts = network, contexts
        self.layers: dict[str, keras.Layer] = {str(i): x for i, x in enumerate(contexts.layers)}
        self.weights = {f"{key}/{w.name}": w for key, x in self.layers.items() for w in tables(x)}
        self.rows = np.zeros(len(names), "int64")
        self.is_fitting = False
        self.on_change: Callable[[Name], None] = _ignore
        self.settle: Callable[[], None] = _ignore
        self.rename(names, pooled)

    def rename(self, names: Sequence[Name | None], pooled: int) -> None:
        self.names, self.pooled = list(names), pooled
        self.ids = {name: k for k, name in enumerate(self.names) if name is not None}

    def id_of(self, name: Name | None) -> int:
        if name is None:
            return self.pooled
        if name not in self.ids:
            spelled = {repr(known).casefold(): known for known in self.ids}
            close = difflib.get_close_matches(repr(name).casefold(), spelled, cutoff=0)
            raise ValueError(
                f"The model has no context named {name!r}. The nearest of its {len(self.ids)} "
                f"names: {[spelled[text] for text in close]}. `adapt` adds a context, and "
                "`context=None` stands for an unknown one."
            )
        return self.ids[name]

    def own_id(self, name: Name) -> int:
        """The id whose gamma, beta and prior `name` has, or will get when it is added."""
        return self.ids.get(name, self.pooled)

    def encode(self, context: Any, rows: int | None = None, argument: str = "context") -> Any:
        """The int32 id of one name, or the ids of many. Given `rows`, always one id per row."""
        names, index = read_names(context, rows, argument)
        return np.array([self.id_of(name) for name in names], "int32")[index]

    def read(self, k: int) -> State:
        values = read_row(list(self.weights.values()), k)
        return dict(zip(self.weights, values, strict=True)) | {"rows": np.array(self.rows[k])}

    def check(self, state: Mapping[str, Any]) -> State:
        """Raises unless `state` could have come from `read`."""
        shapes = {key: tuple(w.shape[1:]) for key, w in self.weights.items()} | {"rows": ()}
        if odd := sorted(state.keys() ^ shapes.keys()):
            raise ValueError(f"`state` is from another network: the two differ in '{odd[0]}'.")
        arrays = {key: np.asarray(value) for key, value in state.items()}
        for key, value in arrays.items():
            signed = key.endswith(("mean", "gamma", "beta"))
            is_sound = value.dtype.kind in "iuf" and np.isfinite(value).all()
            if value.shape != shapes[key] or not is_sound or not (signed or (value >= 0).all()):
                raise ValueError(
                    f"'{key}' in `state` must hold finite{'' if signed else ', non-negative'} "
                    f"numbers of shape {shapes[key]}. Received: {value!r:.80}"
                )
        return arrays

    def mark_measured(self, rows: np.ndarray) -> None:
        """Notes that the statistics were set from so many `rows`, by id. 0 is not measured."""
        self.rows = np.where(rows > 0, rows.round(), self.rows).astype("int64")
        for name, k in self.ids.items():
            if rows[k]:
                self.on_change(name)

    def commit(self, model: keras.Model, states: Mapping[Name, State | None]) -> None:
        """Sets these contexts, or with None removes them: all of them, or on an error none."""
        new = [name for name in states if name not in self.ids]
        size = len(self.names)
        while size - len(self.ids) - 1 < len(new):
            size *= 2
        if self.is_fitting and size > len(self.names):
            raise ValueError(
                f"The model has no spare slots for {new[:5]}, and cannot grow while `fit` runs. "
                "Add these contexts before `fit`, or `remove` others."
            )
        with self.resized(model, size), contextlib.ExitStack() as undo:
            spare = (k for k, name in enumerate(self.names) if name is None and k != self.pooled)
            for name, state in states.items():
                k = self.ids[name] if name in self.ids else next(spare)
                undo.callback(self._write, k, self.names[k], self.read(k))
                self._write(k, None if state is None else name, state or self._blank())
            undo.pop_all()
        for name in states:
            self.on_change(name)

    def _write(self, k: int, name: Name | None, state: State) -> None:
        write_row(list(self.weights.values()), k, [state[key] for key in self.weights])
        old, self.names[k], self.rows[k] = self.names[k], name, state["rows"]
        if old is not None:
            self.ids.pop(old, None)
        if name is not None:
            self.ids[name] = k

    def _blank(self) -> State:
        """A spare row, which keeps nothing of its last owner."""
        state = self.read(self.pooled)
        return state | {key: 0 * state[key] for key in state if key.endswith(("seen", "rows"))}

    @contextlib.contextmanager
    def resized(self, model: keras.Model, size: int) -> Iterator[None]:
        """Changes the number of rows. If the block fails, the change is taken back."""
        if size == len(self.names):
            yield
            return
        rows, names, kept = self.rows, self.names, min(size, len(self.names))
        settings = [
            (layer, key, getattr(layer, key))
            for layer in self.layers.values()
            for key in {"num_contexts", "given_priors"} & vars(layer).keys()
        ]
        strategy = getattr(model, "distribute_strategy", None)
        scope = contextlib.nullcontext if strategy is None else strategy.scope
        try:
            with all_or_nothing(self.weights.values(), scope):
                with scope():
                    resize(self.layers.values(), [*range(kept), *[None] * (size - kept)])
                    self._refit(model, kept)
                self.rows = np.pad(rows[:kept], (0, size - kept))
                self.names = [*names[:kept], *[None] * (size - kept)]
                yield
        except BaseException:
            self.rows, self.names = rows, names
            for setting in settings:
                setattr(*setting)
            with scope():
                self._refit(model, kept)
            raise

    def _refit(self, model: keras.Model, kept: int) -> None:
        """Renews what has the weights' shapes in it: compiled steps, and the optimizer's state."""
        internals.forget_compiled_steps(model)
        internals.forget_compiled_steps(self.network)
        old = getattr(model, "optimizer", None)
        if old is None or not old.built or not any(w.trainable for w in self.weights.values()):
            return
        new = copy_optimizer(old, [(weight, weight) for weight in model.trainable_variables])
        new.build(model.trainable_variables)
        for before, after in zip(old.variables, new.variables, strict=True):
            value = to_host(before)
            if before.shape != after.shape:
                value = np.concatenate([value[:kept], to_host(after)[kept:]])
            assign(after, value)
        model.optimizer = new


def _ignore(*_: Name) -> None:
    pass

"""The rows of the layers' tables: which name has which, and what each holds."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_sbn.adaptation.forward_pass import Passes
from keras_sbn.adaptation.reference import Reference
from keras_sbn.contexts.id_input import Contexts
from keras_sbn.contexts.names import Name, Names
from keras_sbn.contexts.resizing import resize, tables
from keras_sbn.contexts.table_rows import read_row, write_row
from keras_sbn.optimizers.copying import copy_optimizer
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import assign, to_host

# What a context is: a row of each table, keyed "layer number/weight name", and "rows".
State = dict[str, np.ndarray]


class Slots:
    """All that a `ContextModel` knows about its contexts.

    Attributes:
        rows: By id, how many rows the statistics were measured on. A name with 0 has never been
            measured, and follows the pooled context through training.
        by_context: By layer, whether it was trained with statistics for each context.
        is_fitting: Whether `fit` is running, whose compiled step needs the tables' shapes to stay.
    """

    def __init__(self, network: keras.Model, contexts: Contexts, names: Names) -> None:
        self.names, self.layers = names, contexts.layers
        self.passes = Passes(network, contexts)
        self.rows = np.zeros(len(names.by_id), "int64")
        self.by_context = np.zeros(len(self.layers), bool)
        self.is_fitting = False
        self.reference: Reference | None = None
        self.tables = {
            f"{i}/{weight.name}": weight
            for i, layer in enumerate(self.layers)
            for weight in tables(layer)
        }

    def own_id(self, name: Name) -> int:
        """The id whose gamma, beta and prior `name` has, or will get when it is added."""
        return self.names.ids.get(name, self.names.pooled)

    def read(self, k: int) -> State:
        values = read_row(list(self.tables.values()), k)
        return dict(zip(self.tables, values, strict=True)) | {"rows": np.array(self.rows[k])}

    def measured(self, name: Name, statistics: np.ndarray, rows: int) -> State:
        """The state of `name` with other statistics."""
        state = self.read(self.own_id(name)) | {"rows": np.array(rows)}
        for i, columns in enumerate(self.passes.columns):
            state[f"{i}/moving_mean"], state[f"{i}/moving_variance"] = statistics[:, columns]
            state[f"{i}/samples_seen"] = np.array(rows)
        return state

    def check(self, state: Mapping[str, Any]) -> State:
        """Raises unless `state` could have come from `read`."""
        shapes = {key: tuple(table.shape[1:]) for key, table in self.tables.items()} | {"rows": ()}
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

    def commit(self, model: keras.Model, states: Mapping[Name, State | None]) -> None:
        """Sets these contexts, or with None removes them: all of them, or on an error none."""
        names = self.names
        new = [name for name in states if name not in names.ids]
        size = len(names.by_id)
        while size - len(names.ids) - 1 < len(new):
            size *= 2
        if self.is_fitting and size > len(names.by_id):
            raise ValueError(
                f"The model has no spare slots for {new[:5]}, and cannot grow while `fit` runs. "
                "Add these contexts before `fit`, or `remove` others."
            )
        with self.resized(model, size), contextlib.ExitStack() as undo:
            for name, state in states.items():
                k = names.ids[name] if name in names.ids else names.spare()
                undo.callback(self._write, k, names.by_id[k], self.read(k))
                self._write(k, None if state is None else name, state or self._blank())
            undo.pop_all()

    def _write(self, k: int, name: Name | None, state: State) -> None:
        write_row(list(self.tables.values()), k, [state[key] for key in self.tables])
        self.rows[k] = state["rows"]
        self.names.put(k, name)

    def _blank(self) -> State:
        """A spare slot, which keeps nothing of its last owner."""
        state = self.read(self.names.pooled)
        return state | {key: 0 * state[key] for key in state if key.endswith(("seen", "rows"))}

    @contextlib.contextmanager
    def resized(self, model: keras.Model, size: int) -> Iterator[None]:
        """Changes the number of slots. If the block fails, the change is taken back."""
        if size == len(self.rows):
            yield
            return
        rows, by_id = self.rows, self.names.by_id
        values = [(table, to_host(table).copy()) for table in self.tables.values()]
        settings = [(x, x.num_contexts, x.given_priors) for x in self.layers]
        kept = range(min(size, len(rows)))
        picks = [*kept, *[None] * (size - len(kept))]
        try:
            with _scope_of(model):
                resize(self.layers, picks)
                _resize_optimizer(model, list(self.tables.values()), kept)
            self.rows = np.pad(rows[: len(kept)], (0, size - len(kept)))
            self.names.by_id = [None if k is None else by_id[k] for k in picks]
            yield
        except BaseException:
            with _scope_of(model):
                for table, value in values:
                    internals.reshape_variable(table, value)
                for layer, count, priors in settings:
                    layer.num_contexts, layer.given_priors = count, priors
                _resize_optimizer(model, list(self.tables.values()), kept)
            self.rows, self.names.by_id = rows, by_id
            raise
        finally:
            internals.forget_compiled_steps(model)
            internals.forget_compiled_steps(model.network)


def _scope_of(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def _resize_optimizer(model: keras.Model, weights: Sequence[keras.Variable], kept: range) -> None:
    """An optimizer has state in the shape of each trainable table, and cannot be reshaped."""
    old = getattr(model, "optimizer", None)
    if old is None or not old.built or not any(weight.trainable for weight in weights):
        return
    new = copy_optimizer(old, [(weight, weight) for weight in model.trainable_variables])
    new.build(model.trainable_variables)
    for before, after in zip(old.variables, new.variables, strict=True):
        value = to_host(before)
        if before.shape != after.shape:
            value = np.concatenate([value[: len(kept)], to_host(after)[len(kept) :]])
        assign(after, value)
    model.optimizer = new

"""A client's part of a round. A simulation and a Flower site both run exactly this."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.optimizers import LossScaleOptimizer

from keras_sbn.contexts.table import table_of
from keras_sbn.federated import hidden_state
from keras_sbn.federated.accumulation import PENDING, Accumulation
from keras_sbn.federated.aggregation import Update, counter_keys, rows_added
from keras_sbn.federated.client import Client
from keras_sbn.federated.epochs import fit_dataset, fit_rows, is_stock
from keras_sbn.federated.history import Logs, Scores, as_numbers
from keras_sbn.federated.strategy import BATCH_NORMS, Strategy, shared_keys, wrap_optimizer
from keras_sbn.federated.weights import Arrays, Weights, non_finite, to_array
from keras_sbn.optimizers.wrapper import Proximal
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import assign_all, count_rows, to_host
from keras_sbn.runtime.streaming import is_data_set

_LEAST_LOSS_SCALE = 2.0**-16


@dataclass(frozen=True)
class Task:
    """What the server asks of each client in a round, besides the weights to start from."""

    round: int
    seed: int
    batch_size: int
    local_epochs: int
    freeze_statistics: bool


class Trainer:
    """Trains one client after another on one compiled model, and leaks nothing between them."""

    def __init__(self, model: keras.Model, weights: Weights, strategy: Strategy) -> None:
        if table_of(model) is not None:
            raise ValueError(
                "`model` must not be a `ContextModel`, whose `fit` keeps a summary of the training "
                "data outside its weights. Train the network that `keras_sbn.convert` gives, and "
                "make a `ContextModel` of it afterwards."
            )
        optimizer = getattr(model, "optimizer", None)
        if not model.compiled or (optimizer is None and is_stock(model, "train_step")):
            raise ValueError(f"`model` must be compiled with an optimizer; '{model.name}' is not.")
        self.model, self.weights, self.compiled_with = model, weights, optimizer
        self.shared = shared_keys(strategy, weights)
        self.local = sorted(set(weights.variables) - set(self.shared))
        known = set(map(id, weights.variables.values()))
        self._seeds = [variable for variable in model.variables if id(variable) not in known]

        self._counters = counter_keys(weights, self.shared)
        self._optimizer, self._wrapper = _client_optimizer(model, weights, strategy)
        self._accumulation = Accumulation(self._optimizer)
        self._fresh: list[tuple[keras.Variable, np.ndarray]] = []
        self._steps: dict[bool, list] = {False: [None], True: [None]}

    @contextlib.contextmanager
    def borrow(self, task: Task) -> Iterator[None]:
        """Sets the model up for `train`. Afterwards it is again as the user compiled it."""
        model = self.model
        if steps := self._count_steps():
            raise ValueError(
                f"Each client starts from the state of the model's optimizer, which has taken "
                f"{steps} steps. Compile `model` with a new optimizer."
            )
        state = getattr(self._optimizer, "variables", ())
        anchors = {id(v) for v in getattr(self._wrapper, "anchors", ())}
        self._fresh = [(v, to_array(v)) for v in state if id(v) not in anchors]
        self._hidden = self.snapshot()
        own, frozen = self.compiled_with, task.freeze_statistics
        seeds = [(v, to_array(v)) for v in self._seeds]  # a `fit` that fails on JAX empties them
        model.optimizer = self._optimizer
        try:
            with (
                _fixed_statistics(self.weights) if frozen else contextlib.nullcontext(),
                internals.other_train_function(model, self._steps[frozen]),
            ):
                yield
        finally:
            model.optimizer = own
            assign_all([*self._fresh, *seeds])
            model.reset_metrics()

    def train(self, name: str, client: Client, task: Task, start: Arrays) -> tuple[Update, Arrays]:
        """Trains from the weights `start`. Returns what is sent, and what stays on the client."""
        assign_all(self._fresh)
        scaled = isinstance(self._optimizer, LossScaleOptimizer)
        logs = (self._fit_with_loss_scale if scaled else self._fit)(name, client, task, start)
        shared, local = self.weights.read(self.shared), self.weights.read(self.local)
        rows = rows_added(self._counters, start, shared | local)
        local |= self._accumulation.read()
        if fault := non_finite(local):  # the server never sees these
            raise FloatingPointError(f"local {fault}")
        if not self._accumulation.has_stepped():
            warnings.warn(
                "A client had fewer batches in a round than `gradient_accumulation_steps`, and "
                "took no step. Its gradients wait for its next round. Try more `local_epochs`.",
                stacklevel=2,
            )
        return Update(shared, client.num_samples, logs.pop("loss", None), rows, logs), local

    def snapshot(self) -> hidden_state.Snapshot:
        """The state outside the model's weights, which no client may leave to the next."""
        buffers = [self.weights.variables[key] for key in self.weights.buffers]
        return hidden_state.Snapshot(self.model, [*self.model.variables, *buffers])

    def _count_steps(self) -> int:
        return int(to_host(getattr(self._optimizer, "iterations", 0)))

    def _fit_with_loss_scale(self, name: str, client: Client, task: Task, start: Arrays) -> Logs:
        """Loss scaling skips steps until it finds a scale, which could take a small client's
        whole round. Such a client starts again from the scale that it reached."""
        scale, variable = self._optimizer.initial_scale, self._optimizer.dynamic_scale
        while True:
            logs = self._fit(name, client, task, start)
            reached = float(to_array(variable))
            if reached >= scale:
                return logs
            if reached < _LEAST_LOSS_SCALE:
                raise FloatingPointError("its gradients hold NaN or inf at every loss scale")
            if math.log2(scale / reached) <= 0.1 * self._count_steps():
                return logs
            scale = reached
            assign_all(self._fresh)
            variable.assign(scale)

    def _fit(self, name: str, client: Client, task: Task, start: Arrays) -> Logs:
        # Randomness depends on these alone, not on who trained before, or in which process.
        digest = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
        rng = np.random.default_rng([task.seed, task.round, digest])
        self.weights.write({key: start[key] for key in self.weights.variables})
        self._accumulation.write(start.get(PENDING))
        if isinstance(self._wrapper, Proximal):
            values = {id(v): start[key] for key, v in self.weights.variables.items()}
            anchors = [values[id(variable)] for variable in self.model.trainable_variables]
            assign_all(zip(self._wrapper.anchors, anchors, strict=True))

        orders = None if is_data_set(client.x) else _orders(client, task, rng)
        assign_all((v, rng.integers(2**30, size=v.shape).astype(v.dtype)) for v in self._seeds)
        seed, data = int(rng.integers(2**30)), (client.x, client.y, client.sample_weight)
        try:
            if orders is None:
                return fit_dataset(self.model, client.x, seed, task.local_epochs)
            return fit_rows(self.model, data, orders, task.batch_size, seed)
        finally:
            if changed := self._hidden.restore():
                warnings.warn(
                    f"Training changed {', '.join(changed)}, outside the model's weights. That is "
                    "undone after each client, so that none sees another's. Use `add_weight` for "
                    "state that should last.",
                    stacklevel=2,
                )


def _client_optimizer(model: keras.Model, weights: Weights, strategy: Strategy) -> tuple[Any, Any]:
    """The built optimizer that a client steps with, and what is inside its loss scaling."""
    optimizer = getattr(model, "optimizer", None)
    is_changed = strategy.options.get("mu") or strategy.options.get("clipping")
    if is_changed and (optimizer is None or hidden_state.other_optimizers(model)):
        raise ValueError(
            f"{strategy!r} changes the steps of `model.optimizer`, but '{model.name}' steps by "
            "other means. Use 'fedavg', or `clipping=None` and wrap its optimizers yourself."
        )
    if optimizer is None:
        return None, None
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    scaled = isinstance(optimizer, LossScaleOptimizer)
    inner = optimizer.inner_optimizer if scaled else optimizer
    outer = wrapper = wrap_optimizer(strategy, inner, weights)
    if wrapper is inner:
        return optimizer, inner
    if scaled:
        outer = LossScaleOptimizer(wrapper, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    outer.build(model.trainable_variables)
    return outer, wrapper


def evaluate(model: keras.Model, client: Client) -> Scores:
    """The loss and metrics on the client's validation data, if any, and their weight in a mean."""
    if client.validation_data is None:
        return {}, 0
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(client.validation_data)
    logs = model.evaluate(x, y, sample_weight=sample_weight, verbose=0, return_dict=True)
    rows = client.num_samples if is_data_set(x) else keras.tree.flatten(x)[0].shape[0]
    return as_numbers(logs), int(rows)


def _orders(client: Client, task: Task, rng: np.random.Generator) -> list[np.ndarray]:
    """The order of the rows in each local epoch."""
    rows = count_rows(client.x, "x")
    return [
        rng.permutation(rows) if client.shuffle else np.arange(rows)
        for _ in range(task.local_epochs)
    ]


@contextlib.contextmanager
def _fixed_statistics(weights: Weights) -> Iterator[None]:
    """FixBN. A frozen layer uses its moving statistics, but its weights are set to learn on."""
    norms = [x for x in dict.fromkeys(weights.layers.values()) if isinstance(x, BATCH_NORMS)]
    norms = [layer for layer in norms if layer.trainable]
    flags = [(variable, variable.trainable) for layer in norms for variable in layer.weights]

    def switch(trainable: bool) -> None:
        for layer in norms:
            layer.trainable = trainable
        for variable, flag in flags:
            variable.trainable = flag

    switch(False)
    try:
        yield
    finally:
        switch(True)

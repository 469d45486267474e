"""A whole federation in one process."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras

from keras_sbn.federated.client import Client
from keras_sbn.federated.federation import Federation, Replies
from keras_sbn.federated.fingerprint import differ, fingerprint
from keras_sbn.federated.history import Scores
from keras_sbn.federated.new_site import start_site
from keras_sbn.federated.strategy import Strategy
from keras_sbn.federated.training import Task, Trainer, evaluate
from keras_sbn.federated.weights import Weights
from keras_sbn.graph.copying import copy_model
from keras_sbn.optimizers.copying import compile_like


class Simulation(Federation):
    """Federated training in which the clients take turns on one compiled model.

    A client that raises, or whose update is unusable, is left out of that round with a warning.

    Args:
        model: A compiled model, as `strategy.prepare` returns it. Its weights are the starting
            point and are trained in place. Every client starts with a fresh optimizer state,
            so its optimizer must not have taken a step yet.
        clients: Each client's name and its `Client`.
        strategy: A `Strategy`, or its name.
        rounds: The length of the run.
        batch_size: For clients that hold arrays.
        local_epochs: A client's passes over its data in a round.
        fraction: The share of the clients that train in a round; at least one does.
        seed: Sets who trains when, the order of their rows, and the model's random layers.
        checkpoint: A file that is written after every round. If it exists, the run resumes, unless
            the settings, the model or the clients' training data are not those of the file.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import federated

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x, y = np.ones((8, 3)), np.ones(8)
        clients = {"north": federated.Client(x[:4], y[:4]), "south": federated.Client(x[4:], y[4:])}
        federated.Simulation(model, clients, "fedavg", rounds=2).run()
        ```
    """

    def __init__(
        self,
        model: keras.Model,
        clients: Mapping[str, Client],
        strategy: Strategy | str,
        *,
        rounds: int,
        batch_size: int = 32,
        local_epochs: int = 1,
        fraction: float = 1.0,
        seed: int = 0,
        checkpoint: str | os.PathLike | None = None,
    ) -> None:
        if not isinstance(clients, Mapping) or not all(
            isinstance(client, Client) for client in clients.values()
        ):
            raise TypeError(
                f"`clients` must map each name to a `Client`. Received: clients={clients!r:.200}"
            )
        super().__init__(
            model,
            list(clients),
            strategy,
            rounds=rounds,
            batch_size=batch_size,
            local_epochs=local_epochs,
            fraction=fraction,
            seed=seed,
            checkpoint=checkpoint,
        )
        self._clients = clients
        self._trainer = Trainer(model, self._weights, self._strategy)
        self._resume()
        if self._is_personal and (lost := self._state.trained() - set(self._state.local)):
            raise ValueError(
                f"`checkpoint` {checkpoint} lacks the local weights of {sorted(lost)!s:.200}. A "
                "`FlowerServer`'s file never has them: resume it with a `FlowerServer`."
            )
        if checkpoint is not None:
            known, data = self._state.data, {name: fingerprint(x) for name, x in clients.items()}
            self._refuse_other_data(x for x in data if x in known and differ(known[x], data[x]))
            self._state = self._saved = replace(self._state, data=data)  # The next round saves it.

    def model_for(self, client: str) -> keras.Model:
        """A compiled copy of the model, with the global weights and this client's local ones.

        A client that has not trained yet has the mean of the others' local weights.
        """
        if client not in self._clients:
            raise ValueError(
                f"`client` must be one of {list(self._clients)!s:.200}. Received: {client=}"
            )
        copy = self._copy()
        Weights(copy).write(self._state.weights_of(client, self._weights))
        return copy

    def model_for_new_site(self, x: Any, *, check_rows: bool = True) -> keras.Model:
        """A compiled copy of the model for a site that did not train.

        Under "fedbn" and "silobn" the norms start as the mean of the clients' own, and their
        statistics are then measured on `x`, without labels or gradients. Frozen norms keep theirs.
        A strategy that shares everything gives the global model.

        Args:
            x: The site's inputs, in any form that `recalibrate` takes. They should cover the
                classes in about the proportions that the clients had.
            check_rows: As in `recalibrate`, whether to refuse too few rows or a skewed class mix.
        """
        copy, start = self._copy(), self._state.weights_of(None, self._weights)
        start_site(copy, self._strategy, start, bool(self._state.local), x, check_rows)
        return copy

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Each client's loss and metrics on its own validation data, if it has any."""
        return {name: logs for name, (logs, _) in self._score_round().items()}

    def _score_round(self) -> dict[str, Scores]:
        clients = {name: x for name, x in self._clients.items() if x.validation_data is not None}
        if not clients:
            return {}
        scores, hidden = {}, self._trainer.snapshot()
        try:
            for name, client in clients.items():
                self._load(name)
                scores[name] = evaluate(self._model, client)
                hidden.restore()  # a stateful RNN remembers what it was evaluated on
            return scores
        finally:
            hidden.restore()
            self._load()

    def _copy(self) -> keras.Model:
        copy = copy_model(self._model)
        compile_like(self._model, copy)
        return copy

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        if getattr(self._model, "optimizer", None) is not self._trainer.compiled_with:
            self._trainer = Trainer(self._model, self._weights, self._strategy)
        with self._trainer.borrow(task):
            for name in names:
                start = self._state.weights | self._state.local.get(name, {})
                try:
                    update, local = self._trainer.train(name, self._clients[name], task, start)
                except Exception as error:
                    yield name, error, {}
                else:
                    yield name, update, local

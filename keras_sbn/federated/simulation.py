"""A whole federation in one process."""

import os
from collections.abc import Mapping

import keras

from keras_sbn.federated.client import Client
from keras_sbn.federated.federation import Federation, Replies
from keras_sbn.federated.strategy import Strategy
from keras_sbn.federated.training import Task, Trainer, evaluate
from keras_sbn.federated.weights import Arrays


class Simulation(Federation):
    """Federated training in which the clients take turns on one compiled model.

    A client that raises, or whose update is unusable, is left out of that round with a warning.

    Args:
        model: A compiled model, as `strategy.prepare` returns it. Its weights are the starting
            point and are trained in place. Every client starts with a fresh optimizer state.
        clients: Each client's name and its `Client`.
        strategy: A `Strategy`, or its name.
        rounds: The length of the run.
        batch_size: For clients that hold arrays.
        local_epochs: A client's passes over its data in a round.
        fraction: The share of the clients that train in a round; at least one does.
        seed: Sets who trains when, the order of their rows, and the model's random layers.
        checkpoint: A file that is written after every round. If it exists, the run resumes.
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

    def model_for(self, client: str) -> keras.Model:
        """Loads the global weights and this client's local ones into the model, and returns it.

        It is always the same model object. A client that has not trained yet has the initial
        local weights.
        """
        if client not in self._clients:
            raise ValueError(
                f"`client` must be one of {list(self._clients)!s:.200}. Received: {client=}"
            )
        self._weights.write(self._weights_of(client))
        return self._model

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Each client's loss and metrics on its own validation data, if it has any."""
        try:
            return {
                name: evaluate(self.model_for(name), client)
                for name, client in self._clients.items()
                if client.validation_data is not None
            }
        finally:
            self._weights.write(self._state.weights)

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        if self._model.optimizer is not self._trainer.compiled_with:
            self._trainer = Trainer(self._model, self._weights, self._strategy)
        with self._trainer.borrow(task):
            for name in names:
                start = self._weights_of(name)
                try:
                    update, local = self._trainer.train(name, self._clients[name], task, start)
                except Exception as error:
                    yield name, error, {}
                else:
                    yield name, update, local

    def _weights_of(self, name: str) -> Arrays:
        return self._state.weights | self._state.local.get(name, {})

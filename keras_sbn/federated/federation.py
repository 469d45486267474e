"""The server's part: chooses clients, averages their updates, and keeps the checkpoint."""

import math
import os
import uuid
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sbn.arguments import check_counts, check_integer, is_integer
from keras_sbn.federated import checkpoint as checkpoints
from keras_sbn.federated.aggregation import Average, Update, counter_keys
from keras_sbn.federated.strategy import Strategy, check_model, shared_keys
from keras_sbn.federated.training import Task
from keras_sbn.federated.weights import Arrays, Weights, non_finite

# A client's name; its update, or why there is none; and its new local weights, if held here.
Replies: TypeAlias = Generator[tuple[str, Update | Exception | str, Arrays], None, None]


class Federation:
    """Private base class of `Simulation` and `FlowerServer`, which reach the clients."""

    def __init__(
        self,
        model: keras.Model,
        names: Sequence[str],
        strategy: Strategy | str,
        *,
        rounds: int,
        batch_size: int = 32,
        local_epochs: int = 1,
        fraction: float = 1.0,
        seed: int = 0,
        checkpoint: str | os.PathLike | None = None,
    ) -> None:
        check_counts(rounds=rounds, batch_size=batch_size, local_epochs=local_epochs)
        _check_names(names)
        if not isinstance(fraction, float | int | np.floating) or not 0 < fraction <= 1:
            raise ValueError(f"`fraction` must be above 0, at most 1. Received: {fraction=}")
        check_integer("seed", seed, 0, 2**63 - 1)
        self._model, self._weights = model, Weights(model)
        self._strategy = strategy if isinstance(strategy, Strategy) else Strategy(strategy)
        self._path = None if checkpoint is None else Path(checkpoint)
        if self._path is None or not self._path.exists():  # Otherwise it must be the file's model.
            check_model(self._strategy, model)
        if self._strategy.name == "fixbn" and self._strategy.options["freeze_after"] is None:
            self._strategy = Strategy("fixbn", freeze_after=math.ceil(rounds / 2))
        self._shared = shared_keys(self._strategy, self._weights)
        self._counters = counter_keys(self._weights, self._shared)
        self._is_personal = len(self._shared) < len(self._weights.variables)
        self._rounds = int(rounds)
        self._settings: dict[str, Any] = {
            "strategy": self._strategy.name,
            **self._strategy.options,
            "clients": sorted(names),
            "batch_size": int(batch_size),
            "local_epochs": int(local_epochs),
            "fraction": float(fraction),
            "seed": int(seed),
        }
        self._state = checkpoints.Checkpoint(
            uuid.uuid4().hex, self._settings, weights=self._weights.read()
        )
        if fault := non_finite(self._state.weights):
            raise ValueError(f"`model` must have finite weights, but {fault}.")
        self._saved: checkpoints.Checkpoint | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each finished round: its number, `round`; the `clients` whose updates were
        used; `rejected`, the reason for each of the others; and their mean training `loss`."""
        return list(self._state.history)

    def run(self, *, until: int | None = None, verbose: bool = True) -> None:
        """Runs the rounds that remain, or those up to round number `until`.

        Afterwards the model holds the global weights. In the place of those that are not shared
        it has the mean of the clients' own.

        Raises:
            RuntimeError: If a round has no usable update. The earlier rounds are kept.
            OSError: If the checkpoint cannot be written. The round is kept in memory, and the next
                call saves it first.
        """
        if until is not None and not is_integer(until, 0, self._rounds):
            raise ValueError(f"`until` must be a round, 0 to {self._rounds}. Received: {until=}")
        try:
            self._save()
            while len(self._state.history) < (self._rounds if until is None else until):
                record = self._round(len(self._state.history) + 1)
                if verbose:
                    print(_describe(record, self._rounds), flush=True)
        finally:
            self._load()

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        """Has these clients train. Yields a reply for each, in order."""
        raise NotImplementedError

    def _round(self, number: int) -> dict[str, Any]:
        state, settings = self._state, self._settings
        task = Task(
            round=number,
            seed=settings["seed"],
            batch_size=settings["batch_size"],
            local_epochs=settings["local_epochs"],
            freeze_statistics=number > settings.get("freeze_after", math.inf),
        )
        average = Average({key: state.weights[key] for key in self._shared}, self._counters)
        used, rejected, local, cause = [], {}, dict(state.local), None
        with closing(self._exchange(task, self._choose(number))) as replies:
            for name, reply, kept in replies:
                if isinstance(reply, Exception):
                    cause, reply = reply, f"{type(reply).__name__}: {reply}"
                if fault := reply if isinstance(reply, str) else average.add(reply):
                    rejected[name] = fault
                    warnings.warn(f"Round {number} left out client '{name}': {fault}", stacklevel=3)
                else:
                    used.append(name)
                    local[name] = kept
        if not used:
            reasons = "".join(f"\n  '{name}': {fault}" for name, fault in rejected.items())
            raise RuntimeError(f"Round {number} has no usable update.{reasons}") from cause

        record = {"round": number, "clients": used, "rejected": rejected, "loss": average.loss()}
        # One assignment, so that an interruption leaves the round whole or not begun.
        self._state = replace(
            state,
            history=[*state.history, record],
            weights=state.weights | average.weights(),
            local={name: kept for name, kept in local.items() if kept},
        )
        self._save()
        return record

    def _choose(self, number: int) -> list[str]:
        names, settings = self._settings["clients"], self._settings
        count = max(1, round(settings["fraction"] * len(names)))
        rng = np.random.default_rng([settings["seed"], number])
        return [names[i] for i in sorted(rng.permutation(len(names))[:count])]

    def _save(self) -> None:
        """Brings the checkpoint up to date."""
        if self._path is not None and self._saved is not self._state:
            checkpoints.save(self._path, self._state)
            self._saved = self._state

    def _load(self, client: str | None = None) -> None:
        self._weights.write(self._state.weights_of(client, self._weights))

    def _resume(self) -> None:
        """Takes up the run in the checkpoint, or else starts the file."""
        if self._path is None or not self._path.exists():
            self._save()  # a path that cannot be written fails now, not after a round
            return
        saved = checkpoints.completed(checkpoints.load(self._path), self._weights, self._path)
        changes = [
            f"{name} was {saved.settings.get(name)!r} and is now {value!r}"
            for name, value in self._settings.items()
            if saved.settings.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"`checkpoint` {self._path} holds another run: {'; '.join(changes)}. "
                "Restore the settings, or choose another file."
            )
        if len(saved.history) > self._rounds:
            raise ValueError(
                f"`rounds` must be at least the {len(saved.history)} that `checkpoint` "
                f"{self._path} has finished. Received: rounds={self._rounds}"
            )
        self._state = self._saved = saved
        self._load()


def _check_names(names: Sequence[str]) -> None:
    is_list = isinstance(names, list | tuple) and all(isinstance(n, str) and n for n in names)
    if not (is_list and names and len(set(names)) == len(names)):
        raise ValueError(
            "`clients` must have at least one name, and each must be a distinct, non-empty "
            f"string. Received: {names!r:.200}"
        )


def _describe(record: dict[str, Any], rounds: int) -> str:
    used = len(record["clients"])
    loss = "" if record["loss"] is None else f", loss {record['loss']:.4f}"
    asked = used + len(record["rejected"])
    return f"round {record['round']}/{rounds}: {used} of {asked} clients{loss}"

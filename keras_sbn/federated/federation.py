"""The server's part: chooses clients, averages their updates, and keeps the checkpoint."""

import math
import os
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sbn.arguments import check_counts, check_integer, is_integer
from keras_sbn.federated import checkpoint as checkpoints
from keras_sbn.federated.aggregation import Average, Update, counter_keys
from keras_sbn.federated.history import Scores, describe, logs_of, validation_entries
from keras_sbn.federated.strategy import Strategy, check_model, shared_keys
from keras_sbn.federated.training import Task
from keras_sbn.federated.weights import Arrays, Weights, non_finite

# A client's name; its update, or why there is none; and its new local weights, if held here.
Replies: TypeAlias = Generator[tuple[str, Update | Exception | str, Arrays], None, None]
_UNSUITED = (keras.callbacks.BackupAndRestore, keras.callbacks.SwapEMAWeights)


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
        self._saved: checkpoints.Checkpoint | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each finished round.

        It holds the round's number, `round`; the `clients` whose updates were used; `rejected`,
        the reason for each of the others; and the training `loss` and each compiled metric, as
        means over those clients by their sample counts.

        A round that was validated also has `validation`, with each client's scores, and their means
        under `val_loss` and so on. There a client counts by its validation rows, or by
        `num_samples` if those are a data set.
        """
        return list(self._state.history)

    def run(
        self,
        *,
        until: int | None = None,
        verbose: bool = True,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_freq: int = 1,
    ) -> None:
        """Runs the rounds that remain, or those up to round number `until`.

        Afterwards the model holds the global weights. In the place of those that are not shared
        it has the mean of the clients' own.

        Args:
            until: The last round to run.
            verbose: Whether to print a line for each round.
            callbacks: Keras callbacks, to which each round is an epoch. They see the global model
                and the numbers in the round's `history`, but no batches.
            validation_freq: The clients' validation data are scored in every round whose number is
                a multiple of this, or never if it is 0.

        Raises:
            RuntimeError: If a round has no usable update. The earlier rounds are kept.
            OSError: If the checkpoint cannot be written. The round is kept in memory, and the next
                call saves it first.
        """
        if until is not None and not is_integer(until, 0, self._rounds):
            raise ValueError(f"`until` must be a round, 0 to {self._rounds}. Received: {until=}")
        check_integer("validation_freq", validation_freq, 0)
        listeners = keras.callbacks.CallbackList(
            callbacks, model=self._model, epochs=self._rounds, steps=None, verbose=0
        )
        self._check_callbacks(listeners.callbacks)
        self._model.stop_training, best, logs = False, {}, {}
        try:
            self._save()
            self._notify(listeners, listeners.on_train_begin)
            for epoch in range(len(self._state.history), self._rounds if until is None else until):
                self._notify(listeners, listeners.on_epoch_begin, epoch)
                self._round(epoch + 1)
                if validation_freq and (epoch + 1) % validation_freq == 0:
                    self._validate()
                if verbose:
                    print(describe(self._state.history[-1], self._rounds), flush=True)
                logs = logs_of(self._state.history[-1])
                self._notify(listeners, listeners.on_epoch_end, epoch, logs)
                if any(restores_best(x) and x.best_epoch == epoch for x in listeners.callbacks):
                    best = self._state.local
                if self._model.stop_training:
                    break
            if best:  # The callback knows only the global model.
                self._state = replace(self._state, local=self._state.local | best)
            self._notify(listeners, listeners.on_train_end, logs)
        finally:
            self._load()

    def _check_callbacks(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        for callback in callbacks:
            if isinstance(callback, _UNSUITED):
                raise ValueError(
                    f"`callbacks` must not hold a {type(callback).__name__}, because each client "
                    "starts every round with a fresh optimizer. `checkpoint` resumes a run."
                )

    def _notify(
        self, listeners: keras.callbacks.CallbackList, hook: Callable[..., None], *args: Any
    ) -> None:
        """Calls the callbacks on the global model, and keeps their changes to shared weights."""
        if not listeners.callbacks:
            return
        self._load()
        before = self._weights.read(self._shared)
        hook(*args)
        after = self._weights.read(self._shared)
        if changed := {k: x for k, x in after.items() if not np.array_equal(x, before[k])}:
            if fault := non_finite(changed):
                raise ValueError(f"After the callbacks, {fault}.")
            self._state = replace(self._state, weights=self._state.weights | changed)
        self._save()

    def _validate(self) -> None:
        """Adds the clients' validation scores to the last round's record."""
        *earlier, record = self._state.history
        if scores := self._score_round():
            self._state = replace(
                self._state, history=[*earlier, record | validation_entries(scores)]
            )
            self._save()

    def _score_round(self) -> dict[str, Scores]:
        """The scores, after a round, of the clients that have validation data."""
        raise NotImplementedError

    def _exchange(self, task: Task, names: list[str]) -> Replies:
        """Has these clients train. Yields a reply for each, in order."""
        raise NotImplementedError

    def _round(self, number: int) -> None:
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

        record: dict[str, Any] = {"loss": None, **average.logs()}
        record |= {"round": number, "clients": used, "rejected": rejected}
        # One assignment, so that an interruption leaves the round whole or not begun.
        self._state = replace(
            state,
            history=[*state.history, record],
            weights=state.weights | average.weights(),
            local={name: kept for name, kept in local.items() if kept},
        )
        self._save()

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

    def _refuse_other_data(self, changed: Iterable[str]) -> None:
        """Raises if any of these clients, whose data are not what they were, has trained."""
        if names := sorted(self._state.trained().intersection(changed)):
            raise ValueError(
                f"`checkpoint` {self._path} holds a run on other data of {names!s:.200}. Restore "
                "the data, or choose another file. `load_weights` starts a model from this one."
            )

    def _resume(self) -> None:
        """Takes up the run in the checkpoint, or else starts the file."""
        if self._path is None or not self._path.exists():
            if fault := non_finite(self._state.weights):
                raise ValueError(f"`model` must have finite weights, but {fault}.")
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


def restores_best(callback: keras.callbacks.Callback) -> bool:
    return getattr(callback, "restore_best_weights", False)

"""A site of a federation on Flower."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_sbn.extras import import_extra
from keras_sbn.federated import checkpoint as checkpoints
from keras_sbn.federated import flower_records as records
from keras_sbn.federated.accumulation import PENDING
from keras_sbn.federated.client import Client
from keras_sbn.federated.fingerprint import differ, fingerprint
from keras_sbn.federated.strategy import shared_keys
from keras_sbn.federated.training import Task, Trainer, evaluate
from keras_sbn.federated.weights import Arrays, Weights, mismatch
from keras_sbn.runtime.files import replacing

Loader = Callable[[Any], tuple[keras.Model, Client]]


class SiteError(ValueError):
    """An error whose text holds nothing of the site's data, and so may reach the server."""


def flower_client_app(load: Loader) -> Any:
    """Returns the Flower `ClientApp` that answers a `FlowerServer`.

    The SuperNode's node config must hold `name`, the site's name, and `state`, a folder. Under
    `state/name` the site keeps its local weights, and `FlowerServer.evaluate` has it write
    `model.weights.h5` there. Of an exception in `load` or in training the server learns only the
    type, because its text may quote the site's data. The site's own log has the rest.

    Flower's processes may share a GPU, so this function tells JAX and TensorFlow to take its memory
    as they need it, unless the environment says otherwise. Call it before building a model.

    Args:
        load: A function from Flower's `Context` to the compiled model and the site's `Client`.
            Flower starts a process for each message, so it is called for each.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import federated


        def load(context):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            data = np.load(context.node_config["data"])
            return model, federated.Client(data["x"], data["y"])


        # With Flower installed: client_app = federated.flower_client_app(load)
        ```
    """
    if not callable(load):
        raise TypeError(f"`load` must be a function of Flower's context. Received: {load=}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    flower = records.flower()
    app = import_extra("flwr.clientapp", "flower").ClientApp()

    def reply(message: Any, **content: Any) -> Any:
        return flower.Message(flower.RecordDict(content), reply_to=message)

    @app.query()
    @_discreet
    def tell_name(message: Any, context: Any) -> Any:
        name, folder = _read_config(context)
        site: dict[str, Any] = {"name": name}
        if (path := _data_file(folder, _run_id(message.content))).exists():
            # The server must still learn the name, to say whose training then fails.
            with contextlib.suppress(Exception):
                now = fingerprint(load(context)[1])
                site["has_other_data"] = differ(json.loads(path.read_text()), now)
        return reply(message, site=flower.ConfigRecord(site))

    @app.train()
    @_discreet
    def train(message: Any, context: Any) -> Any:
        site, task = _Site(load, message.content, context), Task(**message.content["task"])
        if "optimizer" in message.content:
            site.model.optimizer.learning_rate = message.content["optimizer"]["learning_rate"]
        path = _data_file(site.folder, site.run)
        if not (site.since and path.exists()):
            with replacing(path) as temporary:
                temporary.write_text(json.dumps(fingerprint(site.client)))
        trainer = Trainer(site.model, site.weights, site.strategy)
        with trainer.borrow(task):
            update, local = trainer.train(site.name, site.client, task, site.start)
        if local:
            state = checkpoints.Checkpoint(site.run, local={site.name: local})
            checkpoints.save(site.state_file(task.round), state)
        else:
            site.state_file(task.round).unlink(missing_ok=True)  # of an attempt that was lost
        metrics = flower.MetricRecord({**update.metrics, "num-examples": update.num_samples})
        if update.loss is not None:
            metrics["loss"] = update.loss
        rows = {"rows": records.pack_arrays(update.context_rows)} if update.context_rows else {}
        return reply(message, weights=records.pack_arrays(update.weights), metrics=metrics, **rows)

    @app.evaluate()
    @_discreet
    def score(message: Any, context: Any) -> Any:
        site = _Site(load, message.content, context)
        site.weights.write({key: site.start[key] for key in site.weights.variables})
        with replacing(site.folder / "model.weights.h5") as temporary:
            site.model.save_weights(temporary)
        logs, rows = evaluate(site.model, site.client)
        return reply(message, metrics=flower.MetricRecord({**logs, "num-examples": rows}))

    return app


def _discreet(handler: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Flower sends the server the text of whatever a handler raises."""

    @functools.wraps(handler)
    def handle(message: Any, context: Any) -> Any:
        try:
            return handler(message, context)
        except SiteError:
            raise
        except Exception as error:
            logging.getLogger(__name__).exception("The site could not answer the server.")
            kind = type(error).__name__
        raise SiteError(f"{kind} in `{handler.__name__}`. The site's log has the details.")

    return handle


class _Site:
    """The model, the data and the weights to start from, for one message."""

    def __init__(self, load: Loader, content: Any, context: Any) -> None:
        self.name, self.folder = _read_config(context)
        self.run, since = _run_id(content), int(content["run"]["since"])
        self.since = since
        if content["run"]["name"] != self.name:
            raise SiteError(f"The node has been restarted under the name {self.name!r}.")
        loaded = load(context)
        if not (isinstance(loaded, tuple) and len(loaded) == 2 and isinstance(loaded[1], Client)):
            # Types only: the message reaches the server, and the values may be the site's data.
            parts = loaded if isinstance(loaded, tuple) else (loaded,)
            kinds = ", ".join(type(part).__name__ for part in parts)
            raise SiteError(f"`load` must return a model and a `Client`. Received: {kinds}")
        self.model, self.client = loaded
        self.weights = Weights(self.model)
        self.strategy = records.unpack_strategy(content["strategy"])

        self.start = records.unpack_arrays(content["weights"])
        # The site cannot know whether its last update was used, so the server says which round to
        # go on from. Files before that one will not be asked for again.
        shared = set(shared_keys(self.strategy, self.weights))
        local = {key: v for key, v in self.weights.variables.items() if key not in shared}
        if since and (local or self.state_file(since).exists()):
            self.start |= self._read_state(since, local)
        found = {key: value for key, value in self.start.items() if key != PENDING}
        if fault := mismatch(found, self.weights.variables):
            raise SiteError(f"The site's model is not the server's, where {fault}.")
        for path in self.state_file(since).parent.glob("round-*.npz"):
            if int(path.stem.removeprefix("round-")) < since:
                path.unlink()

    def _read_state(self, round: int, expected: dict[str, Any]) -> Arrays:
        path = self.state_file(round)
        if not path.exists():
            raise SiteError(f"The local weights of round {round} are gone from the `state` folder.")
        buffers = self.weights.read(key for key in self.weights.buffers if key in expected)
        state = buffers | checkpoints.load(path).local.get(self.name, {})
        if fault := mismatch({k: v for k, v in state.items() if k != PENDING}, expected):
            raise SiteError(f"{path.name} does not hold this model's local weights: {fault}.")
        return state

    def state_file(self, round: int) -> Path:
        return self.folder / self.run / f"round-{round:d}.npz"


def _run_id(content: Any) -> str:
    run = str(content["run"]["id"])
    if not re.fullmatch("[0-9a-f]{32}", run):  # it becomes part of a path
        raise SiteError(f"A run's id must be 32 hexadecimal digits. Received: {run!r}")
    return run


def _data_file(folder: Path, run: str) -> Path:
    """The fingerprint of what the site trained on. It stays here, as few rows could be guessed."""
    return folder / f"{run}.data.json"


def _read_config(context: Any) -> tuple[str, Path]:
    name, state = (context.node_config.get(key) for key in ("name", "state"))
    if not (isinstance(name, str) and isinstance(state, str) and name and state):
        raise SiteError(
            'The SuperNode needs `--node-config \'name="NAME" state="FOLDER"\'`. '
            f"Received: {name=}, {state=}"
        )
    return name, Path(state).expanduser() / name

"""Adds, updates and removes contexts while predictions go on."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np

from keras_sbn_serve.batching import Batcher, model_failure
from keras_sbn_serve.contexts import UNKNOWN, Contexts, Name, check_new_name
from keras_sbn_serve.keras_file import KerasModel
from keras_sbn_serve.models import Arrays
from keras_sbn_serve.refusal import Refusal, show
from keras_sbn_serve.state import FORMAT, StateFolder

Report = dict[str, Any]
log = logging.getLogger("uvicorn.error")


class Changes:
    """Changes run one at a time, on a second copy of the model, so predictions need not wait.

    The result goes to the disk, then to the copy that predicts, and only then to the client.
    """

    def __init__(self, batcher: Batcher, path: Path, folder: Path, max_contexts: int) -> None:
        self.max_contexts = max_contexts
        self._batcher, self._served = batcher, cast(KerasModel, batcher.model)
        self._thread = ThreadPoolExecutor(1, "adapt")
        self._state = StateFolder(folder, path)
        self._model = keras.saving.load_model(path, compile=False)
        self._in_file = {str(name): name for name in self._model.contexts}
        try:
            # The second copy is given a saved context only when a client first changes it.
            self._not_copied = self._restore()
        except ValueError:
            self._state.close()
            raise
        self._served.read_contexts()

    def _restore(self) -> set[Name]:
        """Gives the served model the folder's contexts, upgrades their files, and names them."""
        served, folder = self._served.owner, self._state.folder
        saved = {self._in_file.get(str(x.name), x.name): x for x in self._state.read()}
        states = {name: x.state for name, x in saved.items() if x.state}
        if removed := [name for name in saved if name not in states and str(name) in self._in_file]:
            served.remove(removed)
            self._model.remove(removed)
        try:
            served.set_contexts(states)
        except ValueError as error:
            raise ValueError(
                f"The state folder {folder} belongs to another model. Serve that one, or one that "
                f"was trained on from it, or name a new folder. {error}"
            ) from error
        try:
            # One file at a time, so that after a kill each is whole in one format or the other.
            for name in (name for name, x in saved.items() if x.format < FORMAT):
                self._state.write(name, served.get_context(name) if name in states else {})
        except OSError as error:
            raise ValueError(f"Cannot upgrade the state folder {folder}: {error}") from error
        return set(states)

    def close(self) -> None:
        self._thread.shutdown()
        self._state.close()

    async def measure(
        self, text: str, inputs: Arrays, labels: np.ndarray | None, afresh: bool
    ) -> Report:
        method = partial(self._model.adapt if afresh else self._model.update, y=labels)
        return await asyncio.wrap_future(self._thread.submit(self._measure, text, inputs, method))

    async def remove(self, text: str) -> Report:
        return await asyncio.wrap_future(self._thread.submit(self._remove, text))

    def _measure(self, text: str, inputs: Arrays, method: Any) -> Report:
        known = self._find(text)
        name = self._new_name(text) if known is None else known
        before = {} if known is None else self._model.get_context(name)
        try:
            report = method(self._served.pack_data(inputs), name).to_dict()
        except Exception as error:
            # A backend's own errors are long, and show the server's paths.
            if isinstance(error, ValueError | TypeError) and "\n" not in str(error):
                cause = str(error).replace("`x`", "`inputs`").replace("`y`", "`labels`")
                raise Refusal(cause) from None
            log.exception("The model failed to adapt to %r", name)
            raise model_failure(error, inputs) from None
        try:
            state = self._model.get_context(name)
            # Once saved, such a state would stop every later start.
            if not all(np.isfinite(values).all() for values in state.values()):
                raise Refusal("These rows are too large for the model: their statistics overflow.")
            self._commit(name, state)
        except Refusal:
            _apply(self._model, name, before)
            raise
        return report

    def _remove(self, text: str) -> Report:
        if (name := self._find(text)) is None:
            raise Refusal(f"There is no context named {show(text)}.", 404)
        self._commit(name, {})
        self._model.remove(name)
        return {"removed": name}

    def _find(self, text: str) -> Name | None:
        """The context of this name, if there is one. Both copies of the model then have it."""
        if not (entry := self._contexts.by_text.get(text)) or entry.name is None:
            return None
        if entry.name in self._not_copied:
            reading = self._batcher.thread.submit(self._served.owner.get_context, entry.name)
            self._model.set_context(entry.name, reading.result())
            self._not_copied.remove(entry.name)
        return entry.name

    @property
    def _contexts(self) -> Contexts:
        return cast(Contexts, self._served.contexts)

    def _new_name(self, text: str) -> Name:
        check_new_name(text)
        if len(self._contexts.names) >= self.max_contexts:
            raise Refusal(
                f"The server holds at most {self.max_contexts} contexts (--max-contexts). "
                "Remove one first.",
                409,
            )
        if text == str(UNKNOWN) and text not in self._in_file:
            raise Refusal(f"A context cannot be named {text}, which clients send for unknown.")
        # A name keeps the type that it has in the model file, and numbered subjects stay numbers.
        numbered = all(isinstance(name, int) for name in self._in_file.values())
        if re.fullmatch("0|-?[1-9][0-9]{0,14}", text) and numbered:
            return int(text)
        return self._in_file.get(text, text)

    def _commit(self, name: Name, state: Arrays) -> None:
        try:
            if state or str(name) in self._in_file:
                self._state.write(name, state)
            else:
                self._state.delete(name)
        except OSError as error:
            log.error("Could not save the change to %r: %s", name, error)
            raise Refusal(
                f"The change was not made, because it could not be saved: {error.strerror}.", 507
            ) from None
        self._batcher.thread.submit(self._publish, name, state).result()
        log.info("%s the context %r", "Saved" if state else "Removed", name)

    def _publish(self, name: Name, state: Arrays) -> None:
        _apply(self._served.owner, name, state)
        self._served.read_contexts()


def _apply(model: Any, name: Name, state: Arrays) -> None:
    if state:
        model.set_context(name, state)
    else:
        model.remove(name)

"""Adds, updates and removes contexts while predictions go on."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from keras_sbn_serve.batching import Batcher, model_failure
from keras_sbn_serve.contexts import UNKNOWN, Name, check_new_name
from keras_sbn_serve.keras_file import KerasModel
from keras_sbn_serve.models import Arrays
from keras_sbn_serve.refusal import Refusal, show
from keras_sbn_serve.state import StateFolder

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
        self._model = KerasModel(path, 1).owner
        self._in_file = set(self._model.contexts)
        try:
            for name, state in self._state.read():
                _apply(self._model, name, state)
                _apply(self._served.owner, name, state)
        except ValueError:
            self._state.close()
            raise
        self._served.read_contexts()

    def close(self) -> None:
        self._thread.shutdown()
        self._state.close()

    async def measure(
        self, text: str, inputs: Arrays, labels: np.ndarray | None, afresh: bool
    ) -> Report:
        method = self._model.adapt if afresh else self._model.update
        method = method if labels is None else partial(method, y=labels)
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
        entry = self._served.contexts and self._served.contexts.by_text.get(text)
        return entry.name if entry else None

    def _new_name(self, text: str) -> Name:
        check_new_name(text)
        if len(self._model.contexts) >= self.max_contexts:
            raise Refusal(
                f"The server holds at most {self.max_contexts} contexts (--max-contexts). "
                "Remove one first.",
                409,
            )
        if text == str(UNKNOWN) and text not in map(str, self._in_file):
            raise Refusal(f"A context cannot be named {text}, which clients send for unknown.")
        # A name keeps the type that it has in the model file, and numbered subjects stay numbers.
        numbered = all(isinstance(name, int) for name in self._in_file)
        if re.fullmatch("0|-?[1-9][0-9]{0,14}", text) and numbered:
            return int(text)
        return next((name for name in self._in_file if str(name) == text), text)

    def _commit(self, name: Name, state: Arrays) -> None:
        try:
            if state or name in self._in_file:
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

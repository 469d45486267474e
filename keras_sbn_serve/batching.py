"""Runs the requests that arrive together as one batch, whatever their contexts."""

import asyncio
import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from keras_sbn_serve.contexts import Name
from keras_sbn_serve.models import Arrays, Model, count_rows
from keras_sbn_serve.refusal import Refusal
from keras_sbn_serve.requests import Rows


class Answer(NamedTuple):
    outputs: Arrays
    lacking: list[Name]  # The names that were predicted as unknown.


class Batcher:
    """The model's queue. It never waits for company: a batch is what came during the last one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # Keras models are not thread-safe. A request is one job here, and so is a change to a
        # context, which is why a prediction sees a context wholly before or wholly after it.
        self.thread = ThreadPoolExecutor(1, "predict")
        self._waiting: deque[tuple[Rows, asyncio.Future[Answer | Refusal]]] = deque()
        self._task: asyncio.Task[None] | None = None

    async def predict(self, rows: Rows) -> Answer:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((rows, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        if isinstance(result := await future, Refusal):
            raise result
        return result

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            requests, futures = zip(*self._take(), strict=True)
            results = await loop.run_in_executor(self.thread, self._answer, list(requests))
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _take(self) -> list[tuple[Rows, asyncio.Future[Answer | Refusal]]]:
        """The oldest request, and those behind it whose rows have its shape and fit its batch."""
        taken = [self._waiting.popleft()]
        first = taken[0][0].inputs
        room = self.model.batch_sizes[-1] - count_rows(first)
        while self._waiting:
            inputs = self._waiting[0][0].inputs
            room -= count_rows(inputs)
            if room < 0 or any(x.shape[1:] != first[k].shape[1:] for k, x in inputs.items()):
                break
            taken.append(self._waiting.popleft())
        return taken

    def _answer(self, requests: list[Rows]) -> list[Answer | Refusal]:
        try:
            return [*self._run(requests)]
        except Exception as error:
            if len(requests) > 1:  # One client's fault must not fail the others.
                return [result for rows in requests for result in self._answer([rows])]
            if isinstance(error, Refusal):
                return [error]
            # Such as an image too small for a model that takes any size.
            logging.getLogger("uvicorn.error").exception("The model failed on a request")
            return [model_failure(error, requests[0].inputs)]

    def _run(self, requests: list[Rows]) -> list[Answer]:
        counts = [count_rows(rows.inputs) for rows in requests]
        inputs = {k: np.concatenate([rows.inputs[k] for rows in requests]) for k in requests[0][0]}
        lacking: list[list[Name]] = [[] for _ in requests]
        if contexts := self.model.contexts:
            spec, ids = self.model.inputs[contexts.input], []
            for i, rows in enumerate(requests):
                found, lacking[i] = contexts.ids(rows.context, counts[i], self.model.fallback)
                ids += found
            inputs[contexts.input] = np.array(ids, spec.dtype).reshape(-1, *spec.shape)
        outputs = self.model.predict(inputs)
        for y in outputs.values():
            if not (finite := np.isfinite(y)).all():
                raise Refusal(
                    f"The model's output for row {np.argwhere(~finite)[0, 0]} is not finite. "
                    "Are that row's values in the range that the model was trained on?"
                )
        spans = pairwise(accumulate(counts, initial=0))
        return [
            Answer({name: y[start:end] for name, y in outputs.items()}, names)
            for (start, end), names in zip(spans, lacking, strict=True)
        ]


def model_failure(error: Exception, inputs: Arrays) -> Refusal:
    shapes = {name: x.shape for name, x in inputs.items()}
    return Refusal(
        f"The model raised {type(error).__name__} on inputs of shapes {shapes}. "
        "The server's log has the details."
    )

"""Requests that arrive together share a batch, and nothing else."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_sbn_serve import cli
from keras_sbn_serve.batching import Batcher
from keras_sbn_serve.contexts import Context, Contexts
from keras_sbn_serve.models import Model, Spec
from keras_sbn_serve.requests import Rows
from tests.serving.cases import post

pytestmark = pytest.mark.one_backend


def adding_model(batches):
    """Adds 100 times the id to x, records its batches' shapes, and raises on a negative value."""

    def run(inputs):
        batches.append(inputs["x"].shape)
        if (inputs["x"] < 0).any():
            raise RuntimeError("negative")
        return {"y": inputs["x"] + 100 * inputs["ids"][:, None]}

    specs = {"x": Spec((None,), np.dtype("float32")), "ids": Spec((), np.dtype("int32"))}
    contexts = Contexts("ids", [Context(1, "a"), Context(2, "b")], pooled=0)
    return Model(specs, run, [1, 2, 4, 8], contexts)


def together(*requests):
    """The answers to requests made at the same moment, and the batches that the model ran."""
    batcher = Batcher(adding_model(batches := []))

    async def ask_all():
        asked = (batcher.predict(Rows({"x": np.array(x, "float32")}, c)) for x, c in requests)
        return await asyncio.gather(*asked, return_exceptions=True)

    answers = asyncio.run(ask_all())
    return [
        str(a) if isinstance(a, Exception) else a.outputs["y"].tolist() for a in answers
    ], batches


def test_rows_of_different_contexts_share_a_batch():
    answers, batches = together(([[1]], "a"), ([[2], [3]], ["b", None]), ([[4]], "b"))
    assert answers == [[[101]], [[202], [3]], [[204]]]
    assert batches == [(4, 1)]


def test_a_batch_ends_when_it_is_full_or_the_shape_changes():
    requests = [([[i]], None) for i in range(10)] + [([[1, 2]], None), ([[5]] * 9, None)]
    answers, batches = together(*requests)
    assert answers == [x for x, _ in requests]
    assert batches == [(8, 1), (2, 1), (1, 2), (8, 1), (1, 1)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (([[-1]], "a"), "raised RuntimeError on inputs of shapes {'x': (1, 1)}"),
        (([[0], [np.inf]], "a"), "output for row 1 is not finite"),
        (([[0]], "removed meanwhile"), "one of the names ['a', 'b']"),
    ],
)
def test_a_bad_request_fails_no_other_in_its_batch(bad, cause):
    (first, refused, last), _ = together(([[1]], "a"), bad, ([[2]], "b"))
    assert (first, last) == ([[101]], [[202]])
    assert cause in refused


def test_a_refusal_does_not_wait_for_a_busy_model(start, monkeypatch):
    busy, done = threading.Event(), threading.Event()

    def run(inputs):
        busy.set()
        assert done.wait(60)
        return inputs

    model = Model({"x": Spec((None,), np.dtype("float32"))}, run, [1])
    monkeypatch.setattr(cli, "load", lambda *arguments: model)
    client = start("model.keras")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post, client, [[1, 2]])
        assert busy.wait(60)
        refused = post(client, [1])
        done.set()
        assert "must have shape" in refused["detail"]
        assert slow.result() == {"outputs": [[1, 2]]}

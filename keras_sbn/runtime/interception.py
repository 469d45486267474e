"""Watches what layers are fed while a model runs, in custom layers and subclassed models too."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_sbn.runtime import internals
from keras_sbn.runtime.streaming import local_inference


class StopCall(BaseException):
    """Raised by a stand-in to skip the rest of the model. Keras rewrites any `Exception`."""


@contextlib.contextmanager
def around(layers: Sequence[keras.Layer], wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread, each of `layers` runs `wrapper(layer, call, *args, **kwargs)` for `call`."""
    thread = threading.get_ident()

    def wrapped(layer: keras.Layer) -> Callable[..., Any]:
        own = layer.call

        @functools.wraps(own)
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return own(*args, **kwargs)
            return wrapper(layer, own, *args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(internals.patched(layer, "call", wrapped(layer)))
        yield


@contextlib.contextmanager
def intercept(layers: Sequence[keras.Layer], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling one of `layers` runs `stand_in(layer, inputs)` instead.

    No weight changes within the block, and `StopCall` leaves it quietly.
    """

    def call(layer: keras.Layer, _: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return stand_in(layer, inputs)

    with around(layers, call), keras.StatelessScope(), contextlib.suppress(StopCall):
        yield


@contextlib.contextmanager
def scratch_weights(model: keras.Model) -> Iterator[None]:
    """As `local_inference`, and what this thread assigns to weights lasts only for the block."""
    with local_inference(model) as scope:
        is_stateless = isinstance(scope, keras.StatelessScope)
        with contextlib.nullcontext() if is_stateless else keras.StatelessScope():
            yield


StandIn = Callable[..., Any] | None


class _Watching(threading.local):
    stand_ins: tuple[StandIn, StandIn] = (None, None)


_watching = _Watching()


def watcher(is_training: bool) -> StandIn:
    """What `watch` has put in the place of the SBN layers' maths, in this thread."""
    return _watching.stand_ins[is_training]


@contextlib.contextmanager
def watch(stand_in: StandIn, in_training: StandIn = None) -> Iterator[None]:
    """In this thread, SBN layers return `stand_in(layer, x, context, mask)`, also while traced.

    `x` is float32 or wider, `context` is unchecked, and `mask` is None or has the rank of `x`.
    If `stand_in` returns None, the layer does its own maths. `in_training`, if given, takes its
    place in the calls that would use the batch's statistics.
    """
    outer, _watching.stand_ins = _watching.stand_ins, (stand_in, in_training or stand_in)
    try:
        yield
    finally:
        _watching.stand_ins = outer

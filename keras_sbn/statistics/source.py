"""The data that statistics are measured on, and its checks against a model's inputs."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, tree

from keras_sbn.arguments import check_count, check_integer
from keras_sbn.contexts.id_input import Contexts
from keras_sbn.graph.steps import is_graph, match
from keras_sbn.runtime import streaming

CACHE_BYTES = 2**29


@dataclass(frozen=True)
class Source:
    """The data to measure on and how to read it.

    Attributes:
        argument: The caller's name for `data`.
        cache_bytes: The memory for inputs and activations that are kept between layers.
        sharded: Whether the other processes of a job hold the rest of the data.
        complete: Turns a batch of `data` into the batches that the model is called on.
    """

    argument: str
    data: Any
    max_samples: int | None = None
    batch_size: int = streaming.BATCH_SIZE
    cache_bytes: int = CACHE_BYTES
    sharded: bool = False
    complete: Callable[[Any], list[Any]] | None = None

    def __post_init__(self) -> None:
        if streaming.is_one_shot(self.data):
            raise ValueError(
                f"Argument `{self.argument}` is read once for each layer if it is too large to "
                "keep, so it cannot be a generator or iterator: pass arrays, a `tf.data.Dataset`, "
                f"a `PyDataset` or a `DataLoader`. Received: {self.argument}={self.data!r}"
            )
        check_count("batch_size", self.batch_size)
        check_integer("cache_bytes", self.cache_bytes, 0)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples)

    def batches(self, model: keras.Model) -> Iterator[Any]:
        """The inputs of `model`, a batch at a time, as NumPy arrays."""
        for batch in streaming.batches(
            self.data if self.complete else streaming.without_targets(self.data, model),
            batch_size=self.batch_size,
            max_samples=self.max_samples,
            argument=self.argument,
        ):
            yield from self.complete(batch) if self.complete else [batch]


def without_targets(data: Any, contexts: Contexts) -> Any:
    """The `x` of arrays `(x, y)`, where `x` alone fills the inputs other than the ids."""
    return streaming.without_targets(
        data, SimpleNamespace(inputs=tree.flatten(contexts.data_inputs))
    )


def feed(model: keras.Model, contexts: Contexts, batch: Any, ids: np.ndarray, argument: str) -> Any:
    """The inputs of `model`, from a batch that lacks the ids."""
    # The route checks for missing inputs. A subclassed model knows only its first batch's shapes.
    names = {x.name for x in tree.flatten(contexts.data_inputs)} if is_graph(model) else ()
    check_shapes(contexts.data_inputs, batch, argument, names, count_only=not is_graph(model))
    return contexts.feed(batch, ids)


def check_shapes(
    inputs: Any, given: Any, argument: str, optional: Collection[str], count_only: bool = False
) -> list[np.ndarray | None]:
    """Orders a batch like the flat, symbolic `inputs`, or raises if it does not fit them."""
    flat, values = tree.flatten(inputs), match(inputs, given)
    as_many = isinstance(given, dict) or len(tree.flatten(given)) == len(flat)
    if not as_many or not all(
        x.name in optional if value is None else count_only or _fits(x, value)
        for x, value in zip(flat, values, strict=True)
    ):
        expected = {x.name: (None, *x.shape[1:]) for x in flat}
        received = tree.map_structure(lambda x: None if x is None else str(tuple(x.shape)), given)
        raise ValueError(
            f"Argument `{argument}` must hold the inputs {expected}. "
            f"Received: a batch of shapes {received}"
        )
    return values


def _fits(x: KerasTensor, value: np.ndarray) -> bool:
    expected, shape = tuple(x.shape[1:]), tuple(value.shape[1:])
    return any(
        len(a) == len(b) and all(m in (None, n) for m, n in zip(a, b, strict=True))
        for a, b in [(expected, shape), ((*expected, 1), shape), (expected, (*shape, 1))]
    )

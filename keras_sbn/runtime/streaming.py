"""Reads `data`, in any form that `Model.predict` takes, one batch at a time.

`predict` itself will not do: it keeps every output, and under torch DDP it wraps the model and
waits for the other processes, whose shards may have another length.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_sbn.runtime.host import count_rows, map_arrays, take_rows, to_host

BATCH_SIZE = 128
_TF_INFINITE_CARDINALITY = -1


def is_data_set(x: Any) -> bool:
    """Whether `x` yields batches, as opposed to holding arrays."""
    if isinstance(x, list | tuple | dict | str | bytes) or hasattr(x, "shape"):
        return False
    return isinstance(x, keras.utils.PyDataset) or hasattr(x, "__iter__")


def is_one_shot(data: Any) -> bool:
    """Whether reading `data` uses it up, as with a generator."""
    return isinstance(data, Iterator)


def infer(model: keras.Model, inputs: Any) -> Any:
    """Calls `model` on one batch: eagerly, without gradients, and in this process alone."""
    with local_inference(model):
        return model(map_arrays(to_tensor, inputs), training=False)


def without_targets(data: Any, model: keras.Model) -> Any:
    """The `x` of arrays `(x, y)`, where `x` alone fills the inputs of `model`; otherwise `data`."""
    if isinstance(data, tuple) and len(data) in (2, 3):
        num_inputs = len(getattr(model, "inputs", None) or ())
        if len(keras.tree.flatten(data[0])) == num_inputs:
            return data[0]
    return data


def batches(
    data: Any,
    *,
    batch_size: int = BATCH_SIZE,
    max_samples: int | None = None,
    argument: str = "data",
) -> Iterator[Any]:
    """Yields the inputs in each batch of `data`, as NumPy arrays, without targets or weights.

    Args:
        data: Arrays, or lists and dicts of them; or a `tf.data.Dataset`, `PyDataset`, torch
            `DataLoader` or generator of `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`.
        batch_size: Rows per batch when `data` is arrays. Data sets keep their own batches.
        max_samples: Stops after exactly this many rows. Endless data sets need it.
        argument: The name by which errors call `data`.

    Raises:
        ValueError: If `data` has no rows, is endless, or has arrays of unequal lengths.
        TypeError: If `data` has none of these forms.
    """
    seen = 0
    for inputs in _read(data, batch_size, argument, max_samples):
        inputs = map_arrays(to_host, inputs)
        rows = count_rows(inputs, argument)
        if max_samples is not None and seen + rows >= max_samples:
            yield take_rows(inputs, slice(max_samples - seen))
            return
        if rows:
            seen += rows
            yield inputs
    if not seen:
        hint = ", which may have been used up" if is_one_shot(data) else ""
        raise ValueError(
            f"`{argument}` must hold at least one row. "
            f"Received: an empty {type(data).__name__}{hint}"
        )


def whole_batches(data: Any, argument: str, steps: int | None = None) -> Iterator[Any]:
    """The batches of a data set, targets included: all of them, or at most `steps`."""
    if steps is None and _is_endless(data):
        raise ValueError(
            f"`{argument}` must end, because all of it is read: pass the data set before "
            f"`repeat()`, or a finite part of it. Received: an endless {type(data).__name__}"
        )
    if not isinstance(data, keras.utils.PyDataset):
        # Unlike a generator, `islice` has no `close`, which would end the user's stream with ours.
        yield from itertools.islice(data, steps)
        return
    data.on_epoch_begin()
    indices = itertools.count() if data.num_batches is None else range(data.num_batches)
    yield from map(data.__getitem__, itertools.islice(indices, steps))
    data.on_epoch_end()


def _read(data: Any, batch_size: int, argument: str, max_samples: int | None) -> Iterator[Any]:
    leaves = [leaf for leaf in keras.tree.flatten(data) if leaf is not None]
    if leaves and all(hasattr(leaf, "shape") for leaf in leaves):
        for start in range(0, count_rows(data, argument), batch_size):
            yield take_rows(data, slice(start, start + batch_size))
    elif is_data_set(data):
        for batch in whole_batches(data, argument, None if max_samples is None else sys.maxsize):
            yield keras.utils.unpack_x_y_sample_weight(batch)[0]
    else:
        raise TypeError(
            f"`{argument}` must be an array, a list or dict of arrays, a `tf.data.Dataset`, a "
            "`PyDataset`, a torch `DataLoader` or a generator of batches. "
            f"Received: {argument}={repr(data)[:80]} of type {type(data).__name__}"
        )


def _is_endless(data: Any) -> bool:
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches is None
    if callable(getattr(data, "cardinality", None)):
        return int(data.cardinality()) == _TF_INFINITE_CARDINALITY
    return False


def to_tensor(x: np.ndarray) -> Any:
    if x.dtype.kind in "OSU" and keras.backend.backend() != "tensorflow":
        return x
    # As in `predict`, floats become Keras's default. The copy suits torch, which wants to write.
    dtype = keras.config.floatx() if x.dtype.kind == "f" else x.dtype
    return keras.ops.convert_to_tensor(np.array(x, dtype=dtype))


def local_inference(probe: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """A scope in which a call records no gradients and involves no other process."""
    if keras.backend.backend() == "torch":
        import torch

        return torch.no_grad()
    if keras.backend.backend() == "jax":
        spread = [v for v in probe.variables if not getattr(v.value, "is_fully_addressable", True)]
        if spread and all(v.value.is_fully_replicated for v in spread):
            return keras.StatelessScope([(v, v.value.addressable_data(0)) for v in spread])
    return contextlib.nullcontext()

"""A short, repeatable spell of training, by the route that costs the backend least."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_sbn.federated.history import Logs, as_numbers, mean_logs
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import map_arrays, to_host
from keras_sbn.runtime.shuffling import OrderedBatches


def as_rows(value: Any) -> Any:
    """One input or target, in a form that `fit` reads alike and that can be taken by rows."""
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if type(value).__name__ in ("SparseTensor", "RaggedTensor", "BCOO"):
        return value
    is_series = hasattr(value, "to_frame")  # `fit` makes a column of it
    array = to_host(value.to_frame() if is_series else value)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def fit_rows(
    model: keras.Model,
    data: tuple[Any, Any, Any],
    orders: Sequence[np.ndarray],
    batch_size: int,
    seed: int,
) -> Logs:
    """Trains as one `fit` would, with the rows in the given order for each epoch. Returns the loss
    and the metrics over all the epochs.

    `data` is `(x, y, sample_weight)`; the last two may be None. `seed` is for randomness that
    the model's own seed states do not govern.
    """
    if not _is_ordinary(model, data):
        return _fit_reordered(model, data, orders, batch_size, seed)
    given = data if data[2] is not None else data[:2] if data[1] is not None else data[:1]
    dataset = OrderedBatches(given, batch_size, orders)
    if keras.backend.backend() != "tensorflow":
        return fit_dataset(model, dataset, seed)
    # Each `fit` on TensorFlow first traces a tf.data pipeline, which can outlast the training.
    model.reset_metrics()
    with internals.patched(model, "reset_metrics", lambda: None):  # They are to cover all batches.
        for batch in dataset:
            logs = model.train_on_batch(*batch, return_dict=True)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return as_numbers(logs)


def fit_dataset(model: keras.Model, dataset: Any, seed: int, epochs: int = 1) -> Logs:
    """Trains on the batches in the order that `dataset` gives them. Returns as `fit_rows` does."""
    return _fit(model, seed, dataset, epochs=epochs)


def _is_ordinary(model: keras.Model, data: tuple[Any, Any, Any]) -> bool:
    """Whether batches cut here train the model as those of `fit` do, which saves copying `data`.

    A model with steps of its own can tell the two apart, by how a batch is packed for one.
    """
    arrays = [x for x in keras.tree.flatten(data) if x is not None]
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return (
        all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays)
        and (data[2] is None or not keras.tree.is_nested(data[1]))
        and all(is_stock(model, name) for name in ("fit", "train_step", "make_train_function"))
        and model.steps_per_execution == 1
        and not (is_tensorflow and model.run_eagerly)
        and not (is_tensorflow and model.distribute_strategy.num_replicas_in_sync > 1)
    )


def is_stock(model: keras.Model, name: str) -> bool:
    """Whether this method of `model` is the one of `keras.Model`."""
    method = getattr(model, name)
    method = getattr(method, "func", method)  # see `internals.other_train_function`
    return getattr(method, "__func__", None) is getattr(keras.Model, name)


def _fit_reordered(
    model: keras.Model, data: Any, orders: Sequence[np.ndarray], batch_size: int, seed: int
) -> Logs:
    def fit(data: Any, first: int, end: int) -> Logs:
        x, y, sample_weight = data
        options = {"batch_size": batch_size, "initial_epoch": first, "epochs": end}
        return _fit(model, seed + first, x, y, sample_weight=sample_weight, **options)

    if all((np.diff(order) == 1).all() for order in orders):
        return fit(data, 0, len(orders))
    epochs = []
    for epoch, order in enumerate(orders):
        with contextlib.nullcontext() if epoch == len(orders) - 1 else _unfinished(model):
            epochs.append(fit(map_arrays(partial(_permute, order=order), data), epoch, epoch + 1))
    return mean_logs([(logs, 1) for logs in epochs])


@contextlib.contextmanager
def _unfinished(model: keras.Model) -> Iterator[None]:
    """Keeps the end of `fit` from putting the optimizer's moving averages in the weights."""
    if model.optimizer is None:
        yield
        return
    with internals.patched(model.optimizer, "finalize_variable_values", lambda variables: None):
        yield


def _permute(x: Any, order: np.ndarray) -> Any:
    if type(x).__name__ not in ("SparseTensor", "RaggedTensor"):
        return x[order]
    import tensorflow as tf

    if isinstance(x, tf.RaggedTensor):
        return tf.gather(x, order)
    indices = x.indices.numpy().copy()
    indices[:, 0] = np.argsort(order)[indices[:, 0]]
    return tf.sparse.reorder(tf.SparseTensor(indices, x.values, x.dense_shape))


def _fit(model: keras.Model, seed: int, *data: Any, **options: Any) -> Logs:
    with global_seed(model, seed) as callbacks:
        history = model.fit(*data, shuffle=False, callbacks=callbacks, verbose=0, **options)
    return as_numbers(history.history)


@contextlib.contextmanager
def global_seed(model: keras.Model, seed: int) -> Iterator[list[keras.callbacks.Callback]]:
    """Yields callbacks that seed torch's generators on the devices in use, and restores those.

    On torch, a `Dropout` that was given no seed ignores its own state for the global one.
    """
    if keras.backend.backend() != "torch":
        yield []
        return
    import torch

    devices = [x for x in _devices(model) if x.type not in ("cpu", "meta")]
    modules = {device: torch.get_device_module(device) for device in devices}

    def set_seed(logs: Any) -> None:
        torch.default_generator.manual_seed(seed)
        for device, module in modules.items():
            # `manual_seed` is for the current device of its kind. MPS has only one.
            with module.device(device) if hasattr(module, "device") else contextlib.nullcontext():
                module.manual_seed(seed)

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device, module in modules.items():
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        # Not before `fit`: a model's first one draws from the generator as it builds.
        yield [keras.callbacks.LambdaCallback(on_train_begin=set_seed)]


def _devices(model: keras.Model) -> set[Any]:
    """Where the weights are, and where Keras puts new tensors."""
    return {keras.ops.zeros(()).device, *(weight.value.device for weight in model.weights)}

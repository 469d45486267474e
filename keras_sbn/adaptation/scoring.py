"""The loss and metrics of each context on its own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_sbn.runtime import internals, processes
from keras_sbn.runtime.compiling import compiled_inference, is_compiled
from keras_sbn.runtime.host import map_arrays, take_rows, to_host
from keras_sbn.runtime.streaming import to_tensor
from keras_sbn.statistics.rows import Batch


def score_by_context(
    model: keras.Model,
    step: Callable[..., Any],
    rows: Batch,
    weights: Any,
    batch_size: int,
    verbose: int,
) -> dict[int, dict[str, Any]]:
    """What `evaluate` gives for the rows of each id, over all processes.

    `evaluate` itself would compile for each context's last batch, split that among devices, and
    pool what different processes are scoring at the moment.
    """
    data = ([*rows.x, rows.ids], rows.y, weights)
    # Metrics cannot ignore padding, so the rows that are left over go in batches of fixed sizes.
    sizes = [batch_size, 8, 1] if is_compiled(model) else None
    order = np.argsort(rows.ids, kind="stable")
    contexts = np.split(order, np.flatnonzero(np.diff(rows.ids[order])) + 1)
    progress = keras.utils.Progbar(len(contexts), verbose=verbose, unit_name="context")
    with internals.metrics_of_this_process(model):
        internals.build_metrics(model, map_arrays(to_tensor, take_rows(data, slice(batch_size))))
        model.reset_metrics()

        def score() -> dict[int, list[np.ndarray]]:
            states, start = {}, [to_host(variable) for variable in model.metrics_variables]
            for context in contexts:
                state = start
                for batch in _cut(context, batch_size, sizes):
                    state = step(state, *take_rows(data, batch))
                states[int(rows.ids[context[0]])] = state
                progress.add(1)
            return states

        parts, results = processes.gather(score), {}
        for k in sorted(set().union(*parts)):
            # Keras too adds up the metrics' variables over processes.
            state = map(sum, zip(*(part[k] for part in parts if k in part), strict=True))
            with keras.StatelessScope(list(zip(model.metrics_variables, state, strict=True))):
                found = map_arrays(to_host, model.get_metrics_result())
            results[k] = map_arrays(lambda x: x if x.ndim else float(x), found)
    return results


def make_step(model: keras.Model) -> Callable[..., Any]:
    """The `step` of `score_by_context`. It is compiled when it is first called."""
    # Keras weighs each output's loss by the rows of the batch only if their number is static.
    return compiled_inference(model, functools.partial(_step, model), static_shapes=True)


def _step(model: keras.Model, state: list[Any], x: Any, y: Any, weights: Any) -> list[Any]:
    """The metrics' variables after one batch."""
    values = [(variable, variable.value) for variable in model.variables]
    values += zip(model.metrics_variables, state, strict=True)
    with keras.StatelessScope(values, collect_losses=True):
        predictions = model(x, training=False)
        internals.track_loss(model, x, y, predictions, weights)
        model.compute_metrics(x, y, predictions, weights)
        return [variable.value for variable in model.metrics_variables]


def _cut(rows: np.ndarray, batch_size: int, sizes: list[int] | None) -> Iterator[np.ndarray]:
    while len(rows):
        size = next(n for n in sizes if n <= len(rows)) if sizes else batch_size
        yield rows[:size]
        rows = rows[size:]

"""Keeps a layer with state right under `keras.remat` on torch.

There the backward pass runs the layer's Python again, after the first run has moved its state. So
the first run leaves a record, and the second reads that state and changes nothing.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

import keras

from keras_sbn.runtime import internals


@dataclasses.dataclass
class _Record:
    row_sums: Any  # Of the input, to tell the calls of a shared layer apart.
    state: list[tuple[keras.Variable, Any]]
    replays: int = 0


# A record lives as long as its call's graph does. The latest is held here, since it may have none.
_records: weakref.WeakKeyDictionary[keras.Layer, tuple[_Record, list[weakref.ref[_Record]]]] = (
    weakref.WeakKeyDictionary()
)


def repeatable(layer: keras.Layer, x: Any, step: Callable[[], Any]) -> Any:
    """Returns `step()`, the training call of `layer` on `x`, which moves the layer's state once."""
    phase = internals.remat_phase()
    if phase is None:
        return step()
    row_sums = x.detach().flatten(1).sum(1).nan_to_num(0.0, 0.0, 0.0)
    _, references = _records.get(layer, (None, []))
    alive = [record for reference in references if (record := reference())]
    if phase == "again":
        with keras.StatelessScope(_record_of(layer, row_sums, alive).state):
            return step()

    state = [(weight, weight.value.detach().clone()) for weight in layer.non_trainable_weights]
    record = _Record(row_sums, state)
    _records[layer] = record, [weakref.ref(each) for each in (record, *alive)]
    y = step()
    if y.grad_fn is not None:
        y.grad_fn.metadata["keras_sbn"] = record
    return y


def _record_of(layer: keras.Layer, row_sums: Any, records: list[_Record]) -> _Record:
    def distance(record: _Record) -> float:
        same_size = record.row_sums.shape == row_sums.shape
        return float((record.row_sums - row_sums).abs().sum()) if same_size else math.inf

    if not records:
        raise ValueError(
            f"Layer '{layer.name}' is being trained inside a backward pass, and has no record of "
            "its first run. Use `keras.remat`, or torch's checkpoint with `use_reentrant=False`."
        )
    # The latest record is first, and the backward pass reaches the latest call first.
    record = min(records, key=lambda record: (distance(record), record.replays))
    record.replays += 1
    return record

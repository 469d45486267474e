"""Reads and writes one row of many variables, without moving the other rows to the host."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_sbn.runtime.host import to_host


def read_row(variables: Sequence[keras.Variable], index: int) -> list[np.ndarray]:
    values = [variable.value for variable in variables]
    if keras.backend.backend() == "jax":
        return [np.array(row) for row in _for_jax()[0](values, index)]
    return [to_host(value[index]).copy() for value in values]


def write_row(variables: Sequence[keras.Variable], index: int, rows: Sequence[np.ndarray]) -> None:
    rows = [np.array(row, v.dtype) for v, row in zip(variables, rows, strict=True)]
    if keras.backend.backend() == "jax":
        tables = _for_jax()[1]([variable.value for variable in variables], index, rows)
        for variable, table in zip(variables, tables, strict=True):
            variable.assign(table)
        return
    for variable, row in zip(variables, rows, strict=True):
        tensor = keras.ops.convert_to_tensor(row)
        if keras.backend.backend() == "torch":
            variable.value.detach()[index] = tensor
        else:
            variable.assign(keras.ops.scatter_update(variable.value, [[index]], tensor[None]))


@functools.cache
def _for_jax() -> tuple[Callable, Callable]:
    import jax

    return (
        jax.jit(lambda tables, k: [table[k] for table in tables]),
        jax.jit(lambda tables, k, rows: jax.tree.map(lambda t, r: t.at[k].set(r), tables, rows)),
    )

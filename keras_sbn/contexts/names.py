"""Reads the names of contexts."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_sbn.arguments import is_integer
from keras_sbn.runtime.host import to_host

Name: TypeAlias = str | int


def read_names(
    context: Any, rows: int | None = None, argument: str = "context"
) -> tuple[list[Name | None], np.ndarray]:
    """The distinct names in `context`, and each row's index among them."""
    if isinstance(context, str | bytes) or not isinstance(context, Iterable):
        values = np.array(context, dtype=object)
    elif isinstance(context, set | frozenset | dict):
        raise TypeError(f"`{argument}` must be in order. Received: a {type(context).__name__}")
    elif hasattr(context, "shape"):
        # Through pandas, since NumPy would turn its integers into floats beside a missing value.
        column: Any = context
        values = column.to_numpy(object) if hasattr(column, "iloc") else to_host(column)
    else:
        values = np.array(list(context), dtype=object)
    if values.shape[1:] not in [(), (1,)] or (values.ndim and rows not in (None, len(values))):
        each = "per row" if rows is None else f"for each of the {rows} rows"
        raise ValueError(
            f"`{argument}` must be one name, or one {each}. Received: shape {values.shape}"
        )
    found: dict[Name | None, int] = {}
    index = [
        found.setdefault(
            value if type(value) in (str, int) else _name(value, argument, row), len(found)
        )
        for row, value in enumerate(values.ravel().tolist())
    ]
    if not values.ndim:
        return list(found), np.zeros(() if rows is None else rows, int)
    return list(found), np.array(index, int)


def check_named(names: Sequence[Name | None], argument: str = "context") -> list[Name]:
    """Raises if None is among `names`."""
    if None in names:
        raise ValueError(
            f"`{argument}` must give a name here, a string or an integer. Received: None, a "
            "missing value, which stands for the pooled context"
        )
    return [name for name in names if name is not None]


def _name(value: Any, argument: str, row: int) -> Name | None:
    if value is None or isinstance(value, str):
        return value if value is None else str(value)
    # A column of integers becomes floats on its way through many a table.
    if is_integer(value) or (isinstance(value, float | np.floating) and value % 1 == 0):
        return int(value)
    is_missing = str(value) in ("nan", "<NA>", "NaT")
    kind = "a missing value" if is_missing else f"a {type(value).__name__}"
    advice = " Use None for an unknown context." if is_missing else ""
    raise ValueError(
        f"The names in `{argument}` must be strings or integers. Received: {value!r}, {kind}, in "
        f"row {row}.{advice}"
    )

"""Checks of numeric arguments. NumPy's integers count, and `True` does not."""

import math
from numbers import Integral, Real
from typing import Any


def is_integer(value: Any, low: float = -math.inf, high: float = math.inf) -> bool:
    """Whether `value` is an integer from `low` to `high`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Returns `value` as an int, or raises unless it is an integer from `low` to `high`."""
    if not is_integer(value, low, high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be an integer {bounds}. Received: {name}={value!r}")
    return int(value)


def check_count(name: str, value: Any) -> int:
    """Returns `value` as an int, or raises unless it is a positive integer."""
    if not is_integer(value, 1):
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def check_counts(**arguments: Any) -> None:
    """Raises unless each argument is a positive integer."""
    for name, value in arguments.items():
        check_count(name, value)


def check_number(name: str, value: Any, most: float = math.inf) -> float:
    """Returns `value` as a float, or raises unless it is a number from 0 to `most`."""
    if not (isinstance(value, Real) and 0 <= float(value) <= most):
        raise ValueError(f"`{name}` must be a number from 0 to {most}. Received: {name}={value!r}")
    return float(value)

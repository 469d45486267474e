"""Imports of optional packages."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which extra of this package installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature needs `{module}`, which cannot be imported ({error}). It comes with "
            f'the `{extra}` extra: run `pip install ".[{extra}]"` in a clone of keras-sbn.'
        ) from error

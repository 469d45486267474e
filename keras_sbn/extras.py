"""Imports of optional packages."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which package to install, and which extra includes it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top = module.partition(".")[0]
        raise ImportError(
            f"This feature needs `{module}`, which cannot be imported ({error}). It is part of "
            f"the `{extra}` extra: run `pip install {top.replace('_', '-')}`."
        ) from error

"""Batch normalization with statistics per site, sensor or domain, for Keras 3."""

__version__ = "0.1.0"

__all__: list[str] = []

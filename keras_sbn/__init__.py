"""Batch normalization with statistics per site, sensor or domain, for Keras 3."""

from keras_sbn.ops import startup  # noqa: F401

# isort: split

from keras_sbn.layers.supervised_batch_normalization import SupervisedBatchNormalization

__version__ = "0.1.0"

__all__ = [
    "SupervisedBatchNormalization",
]

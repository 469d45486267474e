"""Batch normalization with statistics per site, sensor or domain, for Keras 3."""

from keras_sbn.runtime import startup  # noqa: F401

# isort: split

from keras_sbn import callbacks, datasets, federated, layers, models, optimizers
from keras_sbn.adamatch.domain_batches import DomainBatches
from keras_sbn.adamatch.model import AdaMatch
from keras_sbn.adaptation.batches import ContextBatches
from keras_sbn.adaptation.model import ContextModel
from keras_sbn.callbacks import KMeansContexts, Recalibrate
from keras_sbn.evaluation.compare import compare
from keras_sbn.evaluation.context_classifier import ContextClassifier
from keras_sbn.evaluation.plot_contexts import plot_contexts
from keras_sbn.layers import (
    KMeansAssignment,
    MixtureNormalization,
    ModeNormalization,
    RandomShift,
    SignalAugmentation,
    StrongAugmentation,
    SupervisedBatchNormalization,
    WSConv1D,
    WSConv2D,
    WSConv3D,
    WSDepthwiseConv2D,
)
from keras_sbn.optimizers import AdaptiveGradientClipping
from keras_sbn.surgery.add_context import add_context
from keras_sbn.surgery.convert import convert
from keras_sbn.surgery.fold import fold
from keras_sbn.surgery.predict_clusters import predict_clusters
from keras_sbn.surgery.recalibrate import recalibrate
from keras_sbn.surgery.to_norm_free import to_norm_free

__version__ = "0.1.0"

__all__ = [
    "AdaMatch",
    "AdaptiveGradientClipping",
    "ContextBatches",
    "ContextClassifier",
    "ContextModel",
    "DomainBatches",
    "KMeansAssignment",
    "KMeansContexts",
    "MixtureNormalization",
    "ModeNormalization",
    "RandomShift",
    "Recalibrate",
    "SignalAugmentation",
    "StrongAugmentation",
    "SupervisedBatchNormalization",
    "WSConv1D",
    "WSConv2D",
    "WSConv3D",
    "WSDepthwiseConv2D",
    "add_context",
    "callbacks",
    "compare",
    "convert",
    "datasets",
    "federated",
    "fold",
    "layers",
    "models",
    "optimizers",
    "plot_contexts",
    "predict_clusters",
    "recalibrate",
    "to_norm_free",
]

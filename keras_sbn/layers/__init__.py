"""The package's layers. Each is also a name of `keras_sbn` itself."""

from keras_sbn.layers.augmentation.images import RandomShift, StrongAugmentation
from keras_sbn.layers.augmentation.signals import SignalAugmentation
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.mixture_normalization import MixtureNormalization
from keras_sbn.layers.mode_normalization import ModeNormalization
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.weight_standardization import WSConv1D, WSConv2D, WSConv3D, WSDepthwiseConv2D

__all__ = [
    "KMeansAssignment",
    "MixtureNormalization",
    "ModeNormalization",
    "RandomShift",
    "SignalAugmentation",
    "StrongAugmentation",
    "SupervisedBatchNormalization",
    "WSConv1D",
    "WSConv2D",
    "WSConv3D",
    "WSDepthwiseConv2D",
]

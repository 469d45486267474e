"""The package's layers. Each is also a name of `keras_sbn` itself."""

from keras_sbn.layers.augmentation.images import RandomShift, StrongAugmentation
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.mixture_normalization import MixtureNormalization
from keras_sbn.layers.mode_normalization import ModeNormalization
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.layers.ws_conv1d import WSConv1D
from keras_sbn.layers.ws_conv2d import WSConv2D
from keras_sbn.layers.ws_conv3d import WSConv3D
from keras_sbn.layers.ws_depthwise_conv2d import WSDepthwiseConv2D

__all__ = [
    "KMeansAssignment",
    "MixtureNormalization",
    "ModeNormalization",
    "RandomShift",
    "StrongAugmentation",
    "SupervisedBatchNormalization",
    "WSConv1D",
    "WSConv2D",
    "WSConv3D",
    "WSDepthwiseConv2D",
]

"""The package's callbacks. Each is also a name of `keras_sbn` itself."""

from keras_sbn.callbacks.kmeans_contexts import KMeansContexts
from keras_sbn.callbacks.recalibrate import Recalibrate

__all__ = ["KMeansContexts", "Recalibrate"]

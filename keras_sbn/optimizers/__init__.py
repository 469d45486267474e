"""The package's optimizer. It is also a name of `keras_sbn` itself."""

from keras_sbn.optimizers.adaptive_gradient_clipping import AdaptiveGradientClipping

__all__ = ["AdaptiveGradientClipping"]

"""Scaled weight standardization (Brock et al., 2021), as FedWon uses it."""

from keras import ops

from keras_sbn.ops import Tensor


def standardize_kernel(kernel: Tensor, scale: Tensor | float, epsilon: float) -> Tensor:
    """`scale * (kernel - mean) / sqrt(max(N * variance, epsilon))` for each filter.

    Filters lie along the last axis, and N is the number of weights in one.
    """
    filters = ops.reshape(kernel, (-1, kernel.shape[-1]))
    centred = filters - ops.mean(filters, axis=0)
    # N times the biased variance. The floor comes before the root, whose slope at 0 is infinite.
    energy = ops.maximum(ops.sum(centred * centred, axis=0), epsilon)
    return ops.reshape(centred * (scale * ops.rsqrt(energy)), kernel.shape)

"""Means and biased variances: of each sample, then pooled by context.

Samples are pooled around a pivot near the mean, so the variance stays right when the mean dwarfs
the deviation. The result does not depend on the pivot, so holding it constant leaves derivatives
of every order exact.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.axes import position_axes
from keras_sbn.ops.backends.portable import averaged_moments

# Divisor for a context without values; its square, which gradients hold, does not underflow.
_TINY = 1e-12


class Moments(NamedTuple):
    """One row a sample or context. `count` has one column, or C if a mask covers the channels.

    A sample of a rank 2 input has no variance (None), and unless masked no count (None, for 1).
    """

    count: Tensor
    mean: Tensor
    variance: Tensor


def reduce_samples(x: Tensor, axis: int, mask: Tensor | None = None) -> Moments:
    """Each sample's moments by channel. `mask` is boolean and has the rank of `x`."""
    positions = position_axes(x, axis)
    if not positions:
        if mask is None:
            return Moments(None, x, None)
        return Moments(ops.cast(mask, x.dtype), backend.where(mask, x, 0.0), None)

    if mask is None:
        mean, variance = backend.position_moments(x, axis)
        size = math.prod([ops.shape(x)[position] for position in positions])
        size = size if isinstance(size, int) else ops.cast(size, x.dtype)
        return Moments(backend.ones_like(mean[:, :1]) * size, mean, variance)

    one_channel = x[(slice(None),) * (axis % len(x.shape)) + (slice(1),)]
    count = ops.sum(backend.ones_like(one_channel) * ops.cast(mask, x.dtype), positions)

    def average(values: Tensor) -> Tensor:
        return ops.sum(backend.where(mask, values, 0.0), positions) / ops.maximum(count, 1.0)

    # Padding may hold anything, so it is cleared before it can reach a gradient.
    return Moments(count, *averaged_moments(backend.where(mask, x, 0.0), axis, average))


def sample_moments(x: Tensor, axis: int, mask: Tensor | None = None) -> Moments:
    """Each sample's `(N, 1)` count and `(N, C)` mean and variance, in float32 or wider.

    `mask` has the rank of `x`, or lacks its last axis as a Keras mask does.
    """
    x = ops.cast(x, "float64" if ops.dtype(x) == "float64" else "float32")
    if mask is not None:
        mask = ops.cast(mask, "bool")
        mask = mask if len(mask.shape) == len(x.shape) else ops.expand_dims(mask, -1)
    count, mean, variance = reduce_samples(x, axis, mask)
    count = backend.ones_like(mean[:, :1]) if count is None else count
    return Moments(count, mean, ops.zeros_like(mean) if variance is None else variance)


def finite_samples(samples: Moments) -> Tensor:
    """Which samples hold no NaN, no inf and nothing whose square overflows, as `(N,)` booleans."""
    mean = backend.stop_gradient(samples.mean)
    squares = mean * mean if samples.variance is None else mean * mean + samples.variance
    return ops.sum(backend.stop_gradient(squares), axis=1) < math.inf


def weighted_moments(weights: Tensor, count: Tensor, mean: Tensor, variance: Tensor) -> Moments:
    """Pools samples by `(N, K)` weights over all replicas, at a cost of N x K x C.

    The sums are broadcast products, since a GPU may run a matrix product at reduced precision.
    """
    weights = ops.expand_dims(weights, 2)
    if count is not None:
        weights = weights * ops.expand_dims(count, 1)
    mean = ops.expand_dims(mean, 1)
    count, total = backend.sum_over_replicas(
        [ops.sum(weights, 0), backend.stop_gradient(ops.sum(weights * mean, 0))]
    )
    share = 1.0 / ops.maximum(count, _TINY)
    pivot = backend.stop_gradient(total * share)
    distance = mean - pivot
    squares = distance * distance
    if variance is not None:
        squares = squares + ops.expand_dims(variance, 1)
    total, squares = backend.sum_over_replicas(
        [ops.sum(weights * distance, 0), ops.sum(weights * squares, 0)]
    )
    offset = total * share
    return Moments(count, pivot + offset, variance_about(offset, squares * share))


def variance_about(offset: Tensor, mean_square: Tensor) -> Tensor:
    """The variance of values whose distances from a pivot have this mean and mean square."""
    variance = mean_square - offset * offset
    # Rounding can take a constant channel below zero. NaN passes through.
    return backend.where(variance < 0, 0.0, variance)

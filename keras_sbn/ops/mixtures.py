"""Normalization by components that the layer finds itself: learned gates or a Gaussian mixture.

Channels are last here. Sums over components are broadcast products, not matrix products, which
lose every digit at a large mean and which a GPU may run at reduced precision.
"""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.axes import spread
from keras_sbn.ops.moments import weighted_moments


class Mixture(NamedTuple):
    """Diagonal Gaussians: `(K, C)` means and variances, and `(K,)` priors that sum to 1."""

    mean: Tensor
    variance: Tensor
    priors: Tensor


def mix_standardized(
    x: Tensor, pivot: Tensor, weights: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    """The sum over k of `weights[n, k] * (x[n] - mean[k]) / sqrt(variance[k])`.

    The sum is a straight line in x, so it is taken once a row, at an `(N, C)` pivot near that
    row's values, and not once a position.
    """
    slopes = ops.expand_dims(weights, 2) * ops.rsqrt(variance)
    value = ops.sum(slopes * (ops.expand_dims(pivot, 1) - mean), axis=1)
    if len(x.shape) == 2:
        return value
    return (x - spread(pivot, x, -1)) * spread(ops.sum(slopes, 1), x, -1) + spread(value, x, -1)


def softmax(logits: Tensor) -> Tensor:
    """Over the last axis. `ops.softmax` would warn when there is one component."""
    return ops.exp(ops.log_softmax(logits))


def posterior(points: Tensor, mixture: Mixture) -> Tensor:
    """`p(k | x)` for `(P, C)` points, as `(P, K)`, without gradient."""
    mean, variance, priors = (ops.stop_gradient(values) for values in mixture)
    squares = ops.square(ops.expand_dims(ops.stop_gradient(points), 1) - mean) / variance
    log_likelihood = -0.5 * (ops.sum(squares, axis=2) + ops.sum(ops.log(variance), axis=1))
    return softmax(log_likelihood + ops.log(priors))


def widened(mixture: Mixture, epsilon: float) -> Mixture:
    """The mixture with `epsilon` added to its variances."""
    return mixture._replace(variance=mixture.variance + epsilon)


def fit_mixture(
    points: Tensor, present: Tensor, start: Mixture, steps: int, epsilon: float
) -> tuple[Mixture, Tensor, Tensor]:
    """Runs EM from `start` on the `(P, C)` points whose `(P, 1)` weight `present` is 1, not 0.

    Returns the mixture, with gradients through the last M-step; the `(P, K)` posterior that this
    step used; and the number of points present.
    """
    everything = weighted_moments(ops.ones_like(present), present, ops.stop_gradient(points), None)
    total = everything.count[0, 0]
    # Activations drift in training. Left behind, the start would put all points in one component.
    current = _moved_onto(widened(start, epsilon), everything.mean, everything.variance + epsilon)
    for _ in range(steps):
        weights = posterior(points, current)
        # Each component also gets one point's worth of the whole batch. So none is ever empty or
        # of zero width, and 1 / sqrt(prior) is bounded.
        batch = weighted_moments(weights + 1 / ops.maximum(total, 1.0), present, points, None)
        counts = ops.maximum(batch.count[:, 0], 1.0)
        fitted = Mixture(batch.mean, batch.variance, counts / ops.sum(counts))
        current = widened(fitted, epsilon)
    return fitted, weights, total


def moving_average(old: Tensor, new: Tensor, rate: Tensor) -> Tensor:
    """Moves `old` toward `new`; where `rate` is 0 it stays bit for bit."""
    return backend.where(rate > 0, old * (1 - rate) + ops.stop_gradient(new) * rate, old)


def _moved_onto(mixture: Mixture, mean: Tensor, variance: Tensor) -> Mixture:
    """Shifts and scales each channel of the mixture to have that overall mean and variance."""
    priors = ops.expand_dims(mixture.priors, 1)
    offsets = mixture.mean - ops.sum(priors * mixture.mean, axis=0)
    ratio = variance / ops.sum(priors * (mixture.variance + ops.square(offsets)), axis=0)
    return Mixture(mean + offsets * ops.sqrt(ratio), mixture.variance * ratio, mixture.priors)

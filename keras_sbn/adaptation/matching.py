"""The statistics under which some rows come out with a wanted mean and variance."""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import Moments, finite_samples

# The squared shift, in standard deviations, that a new context is expected to have in any layer.
USUAL_SHIFT = 0.02
# One channel among many needs this many times the margin, to count as further off than its layer.
CHANNEL_MARGIN = 9


class Aim(NamedTuple):
    """Per channel: what the normalized rows should look like, and how far to trust them.

    A negative `variance` asks for the rows' own statistics, as batch normalization takes them.
    `step` scales the move. The noise is the squared error of the mean and the scale that the rows
    suggest, in standard deviations. Of a layer's mean squared shift, only what exceeds `margin`
    times its mean noise counts as a sign that the context is further off than usual.
    `least_noise` is added to both kinds, outside that margin. Shifts are measured against
    `usual_variance`, that of one context, where the old variance is wider for pooling many.
    """

    mean: Tensor
    variance: Tensor
    step: Tensor = 1.0
    mean_noise: Tensor = 0.0
    scale_noise: Tensor = 0.0
    margin: Tensor = 0.0
    least_noise: Tensor = 0.0
    usual_variance: Tensor = float("inf")


def matched_statistics(
    samples: Moments, kept: Tensor, mean: Tensor, variance: Tensor, aim: Aim, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Moves `mean` and `variance`, as `(1, C)`, towards those that give the `kept` rows `aim`.

    With m and v the rows' moments, the whole way leads to

        spread = variance + epsilon
        scale^2 = spread * (v + epsilon) / (aim.variance * spread + epsilon)
        new mean = m - scale * aim.mean,    new variance = scale^2 - epsilon

    so rows that already look like `aim` move nothing, and a constant channel stays as it is.
    The mean and the variance each go `signal / (signal + noise)` of that way.
    """
    kept = (kept & finite_samples(samples))[:, None]
    count, means, variances = (backend.where(kept, values, 0.0) for values in samples)
    total = ops.sum(count, axis=0, keepdims=True)
    shares = count / backend.where(total > 0, total, 1.0)
    m = ops.sum(shares * means, axis=0, keepdims=True)
    v = ops.sum(shares * (variances + (means - m) * (means - m)), axis=0, keepdims=True)

    spread = variance + epsilon
    wanted = aim.variance * spread + epsilon
    squared = (v + epsilon) * backend.where(wanted > 0, spread / wanted, 1.0)
    squared = backend.where(aim.variance < 0, v + epsilon, squared)
    new_mean = m - backend.sqrt(squared) * aim.mean
    new_variance = backend.where(squared > epsilon, squared - epsilon, 0.0)

    usual = backend.where(aim.usual_variance < variance, aim.usual_variance, variance)
    unit = _larger(squared, usual + epsilon)
    unit = backend.where(unit > 0, unit, 1.0)
    moves = (aim.step > 0) & (total > 0)

    def moved(old: Tensor, new: Tensor, shift: Tensor, noise: Tensor) -> Tensor:
        size = shift * shift / unit
        alone = size - CHANNEL_MARGIN * aim.margin * (noise + aim.least_noise)
        excess = _larger(alone, ops.mean(size - aim.margin * noise))
        signal = USUAL_SHIFT + _larger(excess, 0.0)
        share = aim.step * signal / (signal + noise + aim.least_noise)
        return backend.where(moves, (1 - share) * old + share * new, old)

    widening = backend.sqrt(squared) - backend.sqrt(spread)
    return (
        moved(mean, new_mean, new_mean - mean, aim.mean_noise),
        moved(variance, new_variance, widening, aim.scale_noise),
    )


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return backend.where(a > b, a, b)

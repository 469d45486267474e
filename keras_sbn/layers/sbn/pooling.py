"""Each context's mean and variance in a batch (equations 8 and 9), over all replicas."""

from typing import NamedTuple

from keras import ops

from keras_sbn.layers.sbn.context import Context
from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import Moments, finite_samples, variance_about, weighted_moments


class Pooled(NamedTuple):
    """Each context's moments in a batch. Its mean is `pivot + offset`."""

    rows: Tensor  # (K, 1)
    count: Tensor  # (K, 1), or (K, C) if a mask covers the channels
    pivot: Tensor  # A constant.
    offset: Tensor
    variance: Tensor
    distance: Tensor | None  # (N, C), from each sample's mean to its pivot, or to 0 if it has none


def pool(context: Context, samples: Moments, masked: bool, samples_seen: Tensor) -> Pooled:
    """Pools the samples that are known, finite and not all masked, for each of `samples_seen`."""
    kept = finite_samples(samples)
    if context.known is not None:
        kept = kept & context.known
    if masked:
        kept = kept & ops.any(samples.count > 0, axis=1)
    if context.ids is not None:
        return _by_id(context, kept, ops.shape(samples_seen)[0], samples)
    # A zero weight alone would not keep NaN out.
    weights, mean, variance = (
        None if values is None else backend.where(kept[:, None], values, 0.0)
        for values in (context.memberships, samples.mean, samples.variance)
    )
    (rows,) = backend.sum_over_replicas([ops.sum(backend.stop_gradient(weights), axis=0)[:, None]])
    count, mean, variance = weighted_moments(weights, samples.count, mean, variance)
    return Pooled(rows, count, 0.0, mean, variance, None)


def _by_id(context: Context, kept: Tensor, size: int, samples: Moments) -> Pooled:
    """As `weighted_moments` for the `kept` samples, at a cost of N x C."""
    segments = backend.where(kept, context.ids, size)

    def total(values: Tensor) -> Tensor:
        values = values if samples.count is None else values * samples.count
        return backend.segment_sum(values, segments, size)

    constant = backend.stop_gradient(samples.mean)
    rows = backend.segment_sum(backend.ones_like(constant[:, :1]), segments, size)
    count = rows if samples.count is None else backend.segment_sum(samples.count, segments, size)
    if backend.is_alone(constant) and constant.shape[0] != 0:
        # Any one of a context's samples is near enough to its mean, and saves a pass.
        members = backend.last_rows(segments, size + 1)[:size]
        pivot = backend.where(count > 0, backend.gather(constant, members), 0.0)
    else:
        rows, count, sums = backend.sum_over_replicas([rows, count, total(constant)])
        pivot = sums / backend.maximum(count, 1.0)
    if context.known is None:
        distance = samples.mean - backend.gather(pivot, context.ids)
    else:
        pivots = ops.pad(pivot, [[0, 1], [0, 0]])
        distance = samples.mean - backend.gather(
            pivots, backend.where(context.known, context.ids, size)
        )
    squares = distance * distance
    squares = squares if samples.variance is None else squares + samples.variance
    sums, squares = backend.sum_over_replicas([total(distance), total(squares)])
    share = 1.0 / backend.maximum(count, 1.0)
    offset = sums * share
    return Pooled(rows, count, pivot, offset, variance_about(offset, squares * share), distance)

"""The layer's equation (number 7 in https://arxiv.org/abs/2405.17027), and what it reads.

    y = gamma * (x - mean_k) / sqrt(variance_k + epsilon) / sqrt(prior_k) + beta

Within a sample and channel that is a straight line in x. So x is touched only to take its moments
and to apply that line, and everything between works on `(N, C)` and `(K, C)` tensors.
"""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import Moments


class Parameters(NamedTuple):
    """What a call does not change: the layer's weights and arguments of these names."""

    gamma: Tensor | None  # (C,) or (K, C)
    beta: Tensor | None
    priors: Tensor  # (K,)
    prior_scaling: bool
    epsilon: float
    axis: int
    momentum: float
    min_samples: int


class State(NamedTuple):
    """The moving statistics, `(K, C)`, and the rows that each context has seen, `(K,)`."""

    mean: Tensor
    variance: Tensor
    samples_seen: Tensor


class Lines(NamedTuple):
    """`y = x * slope + intercept`, one row a context or sample and one column a channel."""

    slope: Tensor
    intercept: Tensor


def lines_of(mean: Tensor, variance: Tensor, parameters: Parameters) -> Lines:
    """The layer's equation for each row of `mean` and `variance`."""
    spread = variance + parameters.epsilon
    if parameters.prior_scaling:
        spread = spread * parameters.priors[:, None]
    # Not `rsqrt` times gamma: onnxruntime fuses that pair wrongly inside a branch.
    slope = (1.0 if parameters.gamma is None else parameters.gamma) / backend.sqrt(spread)
    return Lines(slope, (0.0 if parameters.beta is None else parameters.beta) - mean * slope)


def moved(state: State, rows: Tensor, batch: Moments, parameters: Parameters) -> State:
    """The moving statistics (equations 10 and 11) after a batch with `(K, 1)` rows per context."""
    # A few values say little about their spread; their distance from the moving mean does.
    drift = batch.mean - state.mean
    widened = batch.variance + (1 + parameters.momentum) / 2 * drift * drift
    variance = backend.where(batch.count >= parameters.min_samples, batch.variance, widened)
    rate = (1 - parameters.momentum) * backend.where(rows < 1, rows, 1.0)
    present, rest = batch.count > 0, 1 - rate
    return State(
        backend.where(present, state.mean * rest + batch.mean * rate, state.mean),
        backend.where(present, state.variance * rest + variance * rate, state.variance),
        state.samples_seen + rows[:, 0],
    )


def look_up(lines: Lines, ids: Tensor) -> Lines:
    """Each sample's line, from its context's."""
    return Lines(*(backend.gather(part, ids) for part in lines))


def lines_of_rows(mean: Tensor, variance: Tensor, parameters: Parameters, ids: Tensor) -> Lines:
    """`look_up` of `lines_of`, at a cost that does not grow with the number of contexts."""

    def rows(table: Tensor | None) -> Tensor | None:
        return table if table is None or len(table.shape) == 1 else backend.gather(table, ids)

    own = parameters._replace(
        gamma=rows(parameters.gamma),
        beta=rows(parameters.beta),
        priors=backend.gather(parameters.priors, ids) if parameters.prior_scaling else None,
    )
    return lines_of(rows(mean), rows(variance), own)


def mix(lines: Lines, weights: Tensor, beta: Tensor | None) -> Lines:
    """For each sample, the sum of the contexts' lines under `(N, K)` weights."""
    # Not a matrix product, which a GPU may run at reduced precision.
    mixed = ops.sum(ops.expand_dims(weights, 2) * ops.concatenate(list(lines), axis=1), axis=1)
    channels = lines.slope.shape[1]
    slope, intercept = mixed[:, :channels], mixed[:, channels:]
    if beta is not None and len(beta.shape) == 1:
        # A shared beta stands outside the sum, whose weights may be slightly off 1.
        intercept = intercept + (1 - ops.sum(weights, axis=1, keepdims=True)) * beta
    return Lines(slope, intercept)

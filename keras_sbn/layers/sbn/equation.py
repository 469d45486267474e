"""The layer's equation (number 7 in https://arxiv.org/abs/2405.17027), and what it reads.

    y = gamma * (x - mean_k) / sqrt(variance_k + epsilon) / sqrt(prior_k) + beta

Within a sample and channel that is a straight line in x. So x is touched only to take its moments
and to apply that line, and everything between works on `(N, C)` and `(K, C)` tensors.
"""

from types import ModuleType
from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend

# Until `momentum` is the faster, moving statistics remember this share of the rows seen. The first
# rows must fade, since the layers before this one have changed most since then.
_SHARE_REMEMBERED = 1 / 3
# Statistics that were copied, or taken from a lone row, count as this many rows.
_FEWEST_REMEMBERED = 8.0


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

    def of_rows(self, ids: Tensor) -> "Parameters":
        """The same with one row per id, in place of one per context."""
        gamma, beta = (
            weight if weight is None or len(weight.shape) == 1 else backend.gather(weight, ids)
            for weight in (self.gamma, self.beta)
        )
        priors = backend.gather(self.priors, ids) if self.prior_scaling else None
        return self._replace(gamma=gamma, beta=beta, priors=priors)


class State(NamedTuple):
    """The moving statistics, `(K, C)`, and the rows that each context has seen, `(K,)`."""

    mean: Tensor
    variance: Tensor
    samples_seen: Tensor


class Lines(NamedTuple):
    """`y = x * slope + intercept`, with one row per context or sample, and a column per channel."""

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


class Rates(NamedTuple):
    """How a batch moves each context's statistics, as columns. An absent context's stay."""

    new: Tensor  # The batch's share.
    kept: Tensor  # The old variance's share.
    widening: Tensor  # The share of the squared change of the mean that counts as variance.


def rates_of(
    seen: Tensor, rows: Tensor, count: Tensor, parameters: Parameters, xp: ModuleType = backend
) -> Rates:
    """The rates for contexts that have `seen` so many rows, and now get `rows` with `count` values.

    A context's first batch replaces its initial statistics, and the rate then falls to
    `1 - momentum`. The columns are tensors, or arrays if `xp` is NumPy.
    """
    if parameters.momentum == 1:
        return Rates(0 * rows, 1 + 0 * rows, 0 * rows)
    is_first = seen <= 0
    remembered = xp.maximum(seen * _SHARE_REMEMBERED, _FEWEST_REMEMBERED)
    settled = (1 - parameters.momentum) * xp.minimum(rows, 1.0)
    new = xp.where(is_first, 1.0, xp.maximum(rows / (remembered + rows), settled))
    new = xp.where(count > 0, new, 0.0)
    # A few values say little about their spread. At first the initial variance makes up for that,
    # with a share that each value halves, and later their distance from the moving mean does.
    initial = xp.where(is_first, xp.minimum(0.5**count, parameters.momentum), 0.0)
    widening = xp.where(is_first | (count >= parameters.min_samples), 0.0, 1 - new / 2)
    return Rates(new, 1 - new + new * initial, widening)


def moved(state: State, rows: Tensor, mean: Tensor, variance: Tensor, rates: Rates) -> State:
    """The moving statistics (equations 10 and 11) after a batch, whose own must all be finite."""
    drift = mean - state.mean
    variance = variance + rates.widening * drift * drift
    return State(
        state.mean + rates.new * drift,
        rates.kept * state.variance + rates.new * variance,
        state.samples_seen + rows[:, 0],
    )


def look_up(lines: Lines, ids: Tensor) -> Lines:
    """Each sample's line, from its context's."""
    return Lines(*(backend.gather(part, ids) for part in lines))


def mix(lines: Lines, weights: Tensor, beta: Tensor | None) -> Lines:
    """For each sample, the sum of the contexts' lines under `(N, K)` weights (equation 4)."""
    # Not a matrix product, which a GPU may run at reduced precision.
    mixed = ops.sum(ops.expand_dims(weights, 2) * ops.concatenate(list(lines), axis=1), axis=1)
    channels = lines.slope.shape[1]
    slope, intercept = mixed[:, :channels], mixed[:, channels:]
    if beta is not None and len(beta.shape) == 1:
        # A shared beta stands outside the sum, whose weights may be slightly off 1.
        intercept = intercept + (1 - ops.sum(weights, axis=1, keepdims=True)) * beta
    return Lines(slope, intercept)

"""Supervised batch normalization (Faye, Azzag and Lebbah, Eq. 4 and 7 to 11) as pure functions.

Within a sample and channel the layer is a straight line, so x is touched only to take its
moments and to apply that line. Everything between works on `(N, C)` and `(K, C)` tensors.
"""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.contexts import Context
from keras_sbn.ops.moments import (
    Moments,
    finite_samples,
    segment_moments,
    split_samples,
    weighted_moments,
)


class Parameters(NamedTuple):
    """What a call does not change. `gamma` and `beta` are `(C,)`, `(K, C)` or None."""

    gamma: Tensor | None
    beta: Tensor | None
    priors: Tensor
    prior_scaling: bool
    epsilon: float
    axis: int


class State(NamedTuple):
    """The moving statistics, `(K, C)`, and the rows that each context has seen, `(K,)`."""

    mean: Tensor
    variance: Tensor
    samples_seen: Tensor


class Line(NamedTuple):
    """Each sample's map from input to output: its `(N, C)` slope, and its value at a pivot."""

    slope: Tensor
    value: Tensor


def normalize_by_batch(
    x: Tensor,
    context: Context,
    mask: Tensor | None,
    parameters: Parameters,
    state: State,
    momentum: float,
    min_samples: int,
) -> tuple[Tensor, State]:
    """Training: the output, and the state after the step."""
    pivot, centred, samples = split_samples(x, parameters.axis, mask)
    kept = context.known & finite_samples(samples)
    if mask is not None:
        kept = kept & ops.any(samples.count > 0, axis=1)
    batch, rows = _pool(context, kept, samples, state.mean.shape[0])

    enough = batch.count >= min_samples
    mean = backend.where(enough, batch.mean, state.mean)
    variance = backend.where(enough, batch.variance, state.variance)

    def usual() -> Line:
        return _own_line(context, pivot, mean, variance, parameters)

    def general() -> Line:
        posterior = _posterior(samples, state, parameters)
        guessed = _mixed_line(posterior, pivot, state.mean, state.variance, parameters)
        return _choose(context.known, usual(), guessed)

    if centred is None:
        y = backend.only_if(ops.any(~context.known), lambda: general().value, lambda: usual().value)
    else:
        line = backend.only_if(ops.any(~context.known), general, usual)
        y = backend.scale_and_shift(centred, line.slope, line.value, parameters.axis)
    return y, _moved(state, batch, rows, enough, momentum)


def normalize_by_state(
    x: Tensor,
    context: Context,
    mask: Tensor | None,
    parameters: Parameters,
    state: State,
    poison: bool,
) -> Tensor:
    """Inference. With `poison` a row with a bad context comes out NaN; without, it is unknown."""
    flat = len(x.shape) == 2
    pivot = x if flat else 0.0
    usable = _usable(state)
    # A context never seen hands its share of the row to the posterior.
    if context.ids is not None:
        settled = context.known & (backend.gather(ops.cast(usable, "int32"), context.ids) > 0)
    else:
        lost = ops.sum(backend.where(usable, 0.0, context.memberships), axis=1)
        settled = context.known & (lost <= 0)

    def usual() -> Line:
        return _own_line(context, pivot, state.mean, state.variance, parameters)

    def general() -> Line:
        samples = split_samples(ops.stop_gradient(x), parameters.axis, mask).moments
        weights = _posterior(samples, state, parameters)
        if context.ids is None:
            share = backend.where(context.known, lost, 1.0)[:, None]
            weights = share * weights + backend.where(usable, context.memberships, 0.0)
        guessed = _mixed_line(weights, pivot, state.mean, state.variance, parameters)
        slope, value = _choose(settled, usual(), guessed)
        if poison:
            value = backend.where(context.valid[:, None], value, float("nan"))
        return Line(slope, value)

    if flat:
        return backend.only_if(ops.any(~settled), lambda: general().value, lambda: usual().value)
    line = backend.only_if(ops.any(~settled), general, usual)
    return backend.scale_and_shift(x, line.slope, line.value, parameters.axis)


def _pool(context: Context, kept: Tensor, samples: Moments, size: int) -> tuple[Moments, Tensor]:
    """Each context's moments over the `kept` samples, and its `(K,)` number of rows."""
    if context.ids is not None:
        batch = segment_moments(context.ids, kept, size, samples)
        rows = backend.segment_sum(ops.cast(kept[:, None], batch.count.dtype), context.ids, size)[
            :, 0
        ]
    else:
        # A zero weight alone would not keep NaN out.
        weights, mean, variance = (
            None if values is None else backend.where(kept[:, None], values, 0.0)
            for values in (context.memberships, samples.mean, samples.variance)
        )
        batch = weighted_moments(weights, samples.count, mean, variance)
        rows = ops.sum(weights, axis=0)
    return batch, backend.sum_over_replicas([ops.stop_gradient(rows)])[0]


def _slopes(variance: Tensor, parameters: Parameters) -> Tensor:
    """Eq. 7's `gamma / sqrt(variance + epsilon) / sqrt(prior)` for each context."""
    slopes = ops.rsqrt(variance + parameters.epsilon)
    if parameters.prior_scaling:
        slopes = slopes * ops.rsqrt(parameters.priors)[:, None]
    return slopes if parameters.gamma is None else slopes * parameters.gamma


def _own_line(
    context: Context, pivot: Tensor, mean: Tensor, variance: Tensor, parameters: Parameters
) -> Line:
    """Eq. 7 for the context that each row names."""
    if context.ids is None:
        return _mixed_line(context.memberships, pivot, mean, variance, parameters)
    slope = backend.gather(_slopes(variance, parameters), context.ids)
    value = (pivot - backend.gather(mean, context.ids)) * slope
    beta = parameters.beta
    if beta is not None:
        value = value + (backend.gather(beta, context.ids) if len(beta.shape) == 2 else beta)
    return Line(slope, value)


def _mixed_line(
    weights: Tensor, pivot: Tensor, mean: Tensor, variance: Tensor, parameters: Parameters
) -> Line:
    """Eq. 4: the sum of the contexts' lines under `(N, K)` weights."""

    def mix(table: Tensor) -> Tensor:
        # Not a matrix product, which a GPU may run at reduced precision.
        return ops.sum(ops.expand_dims(weights, 2) * table, axis=1)

    slopes = _slopes(variance, parameters)
    slope = mix(slopes)
    value = pivot * slope - mix(mean * slopes)
    beta = parameters.beta
    if beta is not None:
        value = value + (mix(beta) if len(beta.shape) == 2 else beta)
    return Line(slope, value)


def _choose(rows: Tensor, yes: Line, no: Line) -> Line:
    rows = rows[:, None]
    return Line(backend.where(rows, yes.slope, no.slope), backend.where(rows, yes.value, no.value))


def _usable(state: State) -> Tensor:
    """The contexts that have statistics; all of them while none has been seen."""
    seen = state.samples_seen > 0
    return seen | ~ops.any(seen)


def _posterior(samples: Moments, state: State, parameters: Parameters) -> Tensor:
    """Eq. 4's `p(k | x)` under diagonal Gaussians, `(N, K)`, without gradient."""
    variance = state.variance + parameters.epsilon
    # Expanding this square into matrix products would cancel every digit at a large mean.
    squares = ops.square(ops.expand_dims(ops.stop_gradient(samples.mean), 1) - state.mean)
    if samples.variance is not None:
        squares = squares + ops.expand_dims(ops.stop_gradient(samples.variance), 1)
    terms = ops.expand_dims(samples.count, 1) * (squares / variance + ops.log(variance))
    log_likelihood = backend.where(_usable(state), -0.5 * ops.sum(terms, axis=2), -float("inf"))
    # The maximum goes first, so that the priors are not lost in the rounding of a huge sum.
    odds = ops.exp(log_likelihood - ops.max(log_likelihood, axis=1, keepdims=True))
    odds = odds * parameters.priors
    return ops.stop_gradient(odds / ops.sum(odds, axis=1, keepdims=True))


def _moved(state: State, batch: Moments, rows: Tensor, enough: Tensor, momentum: float) -> State:
    """Eq. 10 and 11, for the contexts in the batch."""
    count, mean, variance = (ops.stop_gradient(values) for values in batch)
    # A few values say little about their spread; their distance from the moving mean does.
    drift = mean - state.mean
    variance = backend.where(enough, variance, variance + (1 + momentum) / 2 * drift * drift)
    rate = (1 - momentum) * backend.where(rows < 1, rows, 1.0)[:, None]
    present, rest = count > 0, 1 - rate
    return State(
        backend.where(present, state.mean * rest + mean * rate, state.mean),
        backend.where(present, state.variance * rest + variance * rate, state.variance),
        state.samples_seen + rows,
    )

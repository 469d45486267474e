"""Supervised batch normalization (Faye, Azzag and Lebbah, Eq. 4 and 7 to 11) as pure functions.

Within a sample and channel the layer is a straight line, so x is touched only to take its
moments and to apply that line. Everything between works on `(N, C)` and `(K, C)` tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.backends.portable import Apply
from keras_sbn.ops.contexts import Context
from keras_sbn.ops.moments import (
    Moments,
    finite_samples,
    reduce_samples,
    segment_moments,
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


class Lines(NamedTuple):
    """`y = x * slope + intercept`, one row a context or sample and one column a channel."""

    slope: Tensor
    intercept: Tensor


class _Operands(NamedTuple):
    """All that gradients reach through the choice between known and guessed contexts."""

    rows: Tensor | None
    lines: Lines
    memberships: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None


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
    samples, apply = reduce_samples(x, parameters.axis, mask)
    kept = context.known & finite_samples(samples)
    if mask is not None:
        kept = kept & ops.any(samples.count > 0, axis=1)
    batch, rows = _pool(context, kept, samples, state.mean.shape[0])

    enough = batch.count >= min_samples
    mean = backend.where(enough, batch.mean, state.mean)
    variance = backend.where(enough, batch.variance, state.variance)

    def guess(rows: Tensor | None, memberships: Tensor | None) -> Tensor:
        return _posterior(
            samples if rows is None else samples._replace(mean=rows), state, parameters
        )

    lines = _lines(mean, variance, parameters)
    y = _output(x, apply, context, lines, guess, parameters, state)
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
    usable = _usable(state)
    if context.memberships is None:
        has_statistics = backend.gather(usable, context.ids)
    else:
        has_statistics = ops.all(usable | (context.memberships <= 0), axis=1)

    def guess(rows: Tensor | None, memberships: Tensor | None) -> Tensor:
        constant = backend.stop_gradient(x if rows is None else rows)
        samples, _ = reduce_samples(constant, parameters.axis, mask)
        weights = _posterior(samples, state, parameters)
        if memberships is not None:
            # A context never seen hands its share of the row to the posterior.
            lost = ops.sum(backend.where(usable, 0.0, memberships), axis=1, keepdims=True)
            share = backend.where(context.known[:, None], lost, 1.0)
            weights = share * weights + backend.where(usable, memberships, 0.0)
        return backend.where(context.valid[:, None], weights, float("nan")) if poison else weights

    apply = partial(backend.scale_and_shift, x, axis=parameters.axis)
    settled = context._replace(known=context.known & has_statistics)
    lines = _lines(state.mean, state.variance, parameters)
    return _output(x, apply, settled, lines, guess, parameters, state)


def _pool(context: Context, kept: Tensor, samples: Moments, size: int) -> tuple[Moments, Tensor]:
    """Each context's moments over the `kept` samples, and its `(K, 1)` number of rows."""
    if context.ids is not None:
        return segment_moments(context.ids, kept, size, samples)
    # A zero weight alone would not keep NaN out.
    weights, mean, variance = (
        None if values is None else backend.where(kept[:, None], values, 0.0)
        for values in (context.memberships, samples.mean, samples.variance)
    )
    (rows,) = backend.sum_over_replicas([ops.sum(backend.stop_gradient(weights), axis=0)[:, None]])
    return weighted_moments(weights, samples.count, mean, variance), rows


def _lines(mean: Tensor, variance: Tensor, parameters: Parameters) -> Lines:
    """Eq. 7 for each context."""
    spread = variance + parameters.epsilon
    if parameters.prior_scaling:
        spread = spread * parameters.priors[:, None]
    # Not `rsqrt` times gamma: onnxruntime fuses that pair wrongly inside a branch.
    slope = (1.0 if parameters.gamma is None else parameters.gamma) / backend.sqrt(spread)
    return Lines(slope, (0.0 if parameters.beta is None else parameters.beta) - mean * slope)


def _mix(lines: Lines, weights: Tensor, beta: Tensor | None) -> Lines:
    """Eq. 4: for each sample, the sum of the contexts' lines under `(N, K)` weights."""
    # Not a matrix product, which a GPU may run at reduced precision.
    mixed = ops.sum(ops.expand_dims(weights, 2) * ops.concatenate(list(lines), axis=1), axis=1)
    channels = lines.slope.shape[1]
    slope, intercept = mixed[:, :channels], mixed[:, channels:]
    if beta is not None and len(beta.shape) == 1:
        # A shared beta stands outside the sum, whose weights may be slightly off 1.
        intercept = intercept + (1 - ops.sum(weights, axis=1, keepdims=True)) * beta
    return Lines(slope, intercept)


def _output(
    x: Tensor,
    apply: Apply,
    context: Context,
    lines: Lines,
    guess: Callable[[Tensor | None, Tensor | None], Tensor],
    parameters: Parameters,
    state: State,
) -> Tensor:
    """Known rows follow `lines`; the others, the moving statistics under the weights of `guess`."""

    def own(operands: _Operands) -> Lines:
        if operands.memberships is not None:
            return _mix(operands.lines, operands.memberships, operands.beta)
        return Lines(*(backend.gather(part, context.ids) for part in operands.lines))

    def own_or_guessed(operands: _Operands) -> Lines:
        affine = parameters._replace(gamma=operands.gamma, beta=operands.beta)
        weights = guess(operands.rows, operands.memberships)
        guessed = _mix(_lines(state.mean, state.variance, affine), weights, operands.beta)
        pairs = zip(own(operands), guessed, strict=True)
        return Lines(*(backend.where(context.known[:, None], *pair) for pair in pairs))

    def run(branch: Callable[[_Operands], Lines], operands: _Operands) -> Any:
        found = branch(operands)
        return backend.scale_and_shift(operands.rows, *found, axis=1) if flat else tuple(found)

    # At rank 2 the rows' lines are as large as x, so they are applied where they are made.
    flat = len(x.shape) == 2
    result = backend.only_if(
        ~backend.all_true(context.known),
        partial(run, own_or_guessed),
        partial(run, own),
        _Operands(
            x if flat else None, lines, context.memberships, parameters.gamma, parameters.beta
        ),
    )
    return result if flat else apply(*result)


def _usable(state: State) -> Tensor:
    """The contexts that have statistics; all of them while none has been seen."""
    seen = state.samples_seen > 0
    return seen | backend.all_true(~seen)


def _posterior(samples: Moments, state: State, parameters: Parameters) -> Tensor:
    """Eq. 4's `p(k | x)` under diagonal Gaussians, `(N, K)`, without gradient."""
    variance = state.variance + parameters.epsilon
    # Expanding this square into matrix products would cancel every digit at a large mean.
    squares = ops.square(ops.expand_dims(backend.stop_gradient(samples.mean), 1) - state.mean)
    if samples.variance is not None:
        squares = squares + ops.expand_dims(backend.stop_gradient(samples.variance), 1)
    terms = squares / variance + ops.log(variance)
    if samples.count is not None:
        terms = terms * ops.expand_dims(samples.count, 1)
    log_likelihood = backend.where(_usable(state), -0.5 * ops.sum(terms, axis=2), -float("inf"))
    # The maximum goes first, so that the priors are not lost in the rounding of a huge sum.
    odds = ops.exp(log_likelihood - ops.max(log_likelihood, axis=1, keepdims=True))
    odds = odds * parameters.priors
    return backend.stop_gradient(odds / ops.sum(odds, axis=1, keepdims=True))


def _moved(state: State, batch: Moments, rows: Tensor, enough: Tensor, momentum: float) -> State:
    """Eq. 10 and 11, for the contexts in the batch."""
    count, mean, variance = (backend.stop_gradient(values) for values in batch)
    # A few values say little about their spread; their distance from the moving mean does.
    drift = mean - state.mean
    variance = backend.where(enough, variance, variance + (1 + momentum) / 2 * drift * drift)
    rate = (1 - momentum) * backend.where(rows < 1, rows, 1.0)
    present, rest = count > 0, 1 - rate
    return State(
        backend.where(present, state.mean * rest + mean * rate, state.mean),
        backend.where(present, state.variance * rest + variance * rate, state.variance),
        state.samples_seen + rows[:, 0],
    )

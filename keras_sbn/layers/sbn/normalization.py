"""A call of the layer as a pure function: by the batch's statistics, or by the moving ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_sbn.layers.sbn.context import Context
from keras_sbn.layers.sbn.equation import (
    Lines,
    Parameters,
    State,
    lines_of,
    lines_of_rows,
    look_up,
    mix,
    moved,
)
from keras_sbn.layers.sbn.guessing import guessed_lines
from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import (
    Moments,
    finite_samples,
    reduce_samples,
    variance_about,
    weighted_moments,
)

if keras.backend.backend() == "torch":
    from keras_sbn.layers.sbn import torch_training

# Stands for a batch size that is free, when choosing between work per row and per context.
_USUAL_BATCH = 64


class _Operands(NamedTuple):
    """All that gradients reach through the choice between known and guessed contexts."""

    rows: Tensor | None  # What the lines are applied to, at rank 2.
    lines: Any  # The batch's `Lines` in training, and else None.
    memberships: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None


class _Pooled(NamedTuple):
    """Each context's moments in a batch. Its mean is `pivot + offset`."""

    rows: Tensor  # (K, 1)
    count: Tensor  # (K, 1), or (K, C) if a mask covers the channels
    pivot: Tensor  # A constant.
    offset: Tensor
    variance: Tensor
    distance: Tensor | None  # (N, C), from each sample's mean to its context's pivot


def normalize_by_batch(
    x: Tensor, context: Context, mask: Tensor | None, parameters: Parameters, state: State
) -> tuple[Tensor, State]:
    """Training: the output, and the state after the step."""
    stepwise = partial(_by_batch, context=context, mask=mask)
    # Only eager torch has read the ids, and found them all known.
    if context.known is None and mask is None and torch_training.can_train(x, parameters):
        return torch_training.train(x, context.ids, parameters, state, stepwise)
    return stepwise(x, parameters, state)


def _by_batch(
    x: Tensor, parameters: Parameters, state: State, context: Context, mask: Tensor | None
) -> tuple[Tensor, State]:
    state = State(*map(backend.hold, state))
    parameters = parameters._replace(priors=backend.hold(parameters.priors))
    samples = reduce_samples(x, parameters.axis, mask)
    batch = _pool(context, samples, mask is not None, state.mean.shape[0])

    enough = batch.count >= parameters.min_samples
    variance = backend.where(enough, batch.variance, state.variance)
    flat = len(x.shape) == 2
    centred = flat and mask is None and batch.distance is not None
    if centred:  # Pooling has made `x - pivot`, which keeps its digits at a large mean.
        mean = backend.where(enough, batch.offset, state.mean - batch.pivot)
    else:
        mean = backend.where(enough, batch.pivot + batch.offset, state.mean)

    def own(operands: _Operands) -> Lines:
        if operands.memberships is None:
            return look_up(operands.lines, context.ids)
        return mix(operands.lines, operands.memberships, operands.beta)

    def guessed(operands: _Operands) -> Lines:
        affine = parameters._replace(gamma=operands.gamma, beta=operands.beta)
        return guessed_lines(samples, context, affine, state)

    rows = batch.distance if centred else x if flat else None
    lines = lines_of(mean, variance, parameters)
    operands = _Operands(rows, lines, context.memberships, parameters.gamma, parameters.beta)
    apply = partial(backend.scale_and_shift_to_train, x, axis=parameters.axis)
    y = _output(apply, context, own, guessed, operands, uncentred=x if centred else None)
    moments = batch.count, batch.pivot + batch.offset, batch.variance
    return y, moved(state, batch.rows, Moments(*map(backend.stop_gradient, moments)), parameters)


def normalize_by_state(
    x: Tensor,
    context: Context,
    mask: Tensor | None,
    parameters: Parameters,
    state: State,
    poison: bool,
) -> Tensor:
    """Inference. With `poison` a row with a bad context comes out NaN; without, it is unknown."""
    batch_size = x.shape[0] if isinstance(x.shape[0], int) else _USUAL_BATCH

    def own(operands: _Operands) -> Lines:
        affine = parameters._replace(gamma=operands.gamma, beta=operands.beta)
        if operands.memberships is None and state.mean.shape[0] > batch_size:
            return lines_of_rows(state.mean, state.variance, affine, context.ids)
        lines = lines_of(backend.hold(state.mean), state.variance, affine)
        if operands.memberships is None:
            return look_up(lines, context.ids)
        return mix(lines, operands.memberships, operands.beta)

    def guessed(operands: _Operands) -> Lines:
        affine = parameters._replace(gamma=operands.gamma, beta=operands.beta)
        samples = reduce_samples(backend.stop_gradient(x), parameters.axis, mask)
        soft = context._replace(memberships=operands.memberships)
        slope, intercept = guessed_lines(samples, soft, affine, state)
        if poison:
            intercept = backend.where(context.valid[:, None], intercept, float("nan"))
        return Lines(slope, intercept)

    rows = x if len(x.shape) == 2 else None
    operands = _Operands(rows, None, context.memberships, parameters.gamma, parameters.beta)
    apply = partial(backend.scale_and_shift, x, axis=parameters.axis)
    return _output(apply, context, own, guessed, operands)


def _pool(context: Context, samples: Moments, masked: bool, size: int) -> _Pooled:
    """Each context's moments, over the rows that are known, finite and not all masked."""
    kept = finite_samples(samples)
    if context.known is not None:
        kept = kept & context.known
    if masked:
        kept = kept & ops.any(samples.count > 0, axis=1)
    if context.ids is not None:
        return _pool_by_id(context.ids, kept, size, samples)
    # A zero weight alone would not keep NaN out.
    weights, mean, variance = (
        None if values is None else backend.where(kept[:, None], values, 0.0)
        for values in (context.memberships, samples.mean, samples.variance)
    )
    (rows,) = backend.sum_over_replicas([ops.sum(backend.stop_gradient(weights), axis=0)[:, None]])
    count, mean, variance = weighted_moments(weights, samples.count, mean, variance)
    return _Pooled(rows, count, 0.0, mean, variance, None)


def _pool_by_id(ids: Tensor, kept: Tensor, size: int, samples: Moments) -> _Pooled:
    """As `weighted_moments` for the `kept` samples, at a cost of N x C."""
    segments = backend.where(kept, ids, size)

    def pool(values: Tensor) -> Tensor:
        values = values if samples.count is None else values * samples.count
        return backend.segment_sum(values, segments, size)

    constant = backend.stop_gradient(samples.mean)
    rows = backend.segment_sum(backend.ones_like(constant[:, :1]), segments, size)
    count = rows if samples.count is None else backend.segment_sum(samples.count, segments, size)
    rows, count, total = backend.sum_over_replicas([rows, count, pool(constant)])
    share = 1.0 / backend.where(count > 0, count, 1.0)
    pivot = total * share
    distance = samples.mean - backend.gather(pivot, ids)
    squares = distance * distance
    squares = squares if samples.variance is None else squares + samples.variance
    total, squares = backend.sum_over_replicas([pool(distance), pool(squares)])
    offset = total * share
    return _Pooled(rows, count, pivot, offset, variance_about(offset, squares * share), distance)


def _output(
    apply: Callable[[Tensor, Tensor], Tensor],
    context: Context,
    own: Callable[[_Operands], Lines],
    guessed: Callable[[_Operands], Lines],
    operands: _Operands,
    uncentred: Tensor | None = None,
) -> Tensor:
    """Known rows follow their `own` lines, and the others the `guessed` ones.

    If `operands.rows` are centred, the guessed lines are applied to `uncentred` in their place.
    """

    def finish(lines: Lines, rows: Tensor | None) -> Any:
        # At rank 2 the rows' lines are as large as x, so they are applied where they are made.
        return tuple(lines) if rows is None else backend.scale_and_shift(rows, *lines, axis=1)

    def usual(operands: _Operands) -> Any:
        return finish(own(operands), operands.rows)

    def general(operands: _Operands) -> Any:
        known, rows = context.known[:, None], operands.rows
        if uncentred is not None:
            with_gradient = backend.stop_gradient(uncentred) + (rows - backend.stop_gradient(rows))
            rows = backend.where(known, rows, with_gradient)
        pairs = zip(own(operands), guessed(operands), strict=True)
        return finish(Lines(*(backend.where(known, *pair) for pair in pairs)), rows)

    if isinstance(context.all_known, bool):
        result = usual(operands) if context.all_known else general(operands)
    else:
        result = backend.branch(context.all_known, usual, general, operands)
    return apply(*result) if operands.rows is None else result

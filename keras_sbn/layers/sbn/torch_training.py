"""The usual training call in eager torch, with its gradient written out.

Eager torch pays for every kernel, and this takes half as many as autograd does on the portable
steps of `normalization`. It computes the same, and is tested against them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from keras_sbn.layers.sbn.equation import Parameters, State, moved
from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes
from keras_sbn.ops.backends.torch import is_alone, is_plain, spread
from keras_sbn.ops.moments import Moments

Stepwise = Callable[[Tensor, Parameters, State], tuple[Tensor, State]]


class _Batch(NamedTuple):
    """Each context's statistics in this batch; the moving ones where it has not `enough` values."""

    mean: Tensor
    variance: Tensor
    enough: Tensor  # (K, 1) bool
    divisor: Tensor  # (K, 1), the number of rows or 1
    source: Tensor  # x; at rank 2, its distance from a pivot
    origin: Tensor  # `mean`, measured as `source` is


def can_train(x: Tensor, parameters: Parameters) -> bool:
    """Whether the call runs in one process, and on ordinary tensors."""
    affine = [weight for weight in (parameters.gamma, parameters.beta) if weight is not None]
    return x.numel() > 0 and is_alone(x) and is_plain(x, *affine)


def train(
    x: Tensor, ids: Tensor, parameters: Parameters, state: State, stepwise: Stepwise
) -> tuple[Tensor, State]:
    """What `stepwise` gives, which runs only for derivatives that are not written out here."""
    with torch.no_grad():
        batch, after, spare = _measure(x, ids, parameters, state)

    def again(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        affine = parameters._replace(gamma=gamma, beta=beta)
        return stepwise(x, affine, State(mean, variance, state.samples_seen))[0]

    gamma, beta = parameters.gamma, parameters.beta
    return _Normalize.apply(x, gamma, beta, (ids, parameters, batch, spare, again)), after


def _measure(
    x: Tensor, ids: Tensor, parameters: Parameters, state: State
) -> tuple[_Batch, State, Tensor]:
    """The batch's statistics, the state after it, and a spare tensor like x."""
    positions, (size, channels) = position_axes(x, parameters.axis), state.mean.shape
    if positions:
        means = x.mean(positions)  # torch sums in a cascade, so this needs no correction.
        spare = x - spread(means, positions)
        variances = spare.square_().mean(positions)
        kept = torch.addcmul(variances, means, means).sum(1) < torch.inf
    else:
        means, kept = x, torch.linalg.vector_norm(x, dim=1) < torch.inf

    # Rows that hold NaN or inf are added to a last row, which is not read.
    segments = torch.where(kept, ids, size)[:, None]
    index, sums = segments.expand_as(means), x.new_zeros(3, size + 1, channels)
    rows = x.new_zeros(size + 1, 1).scatter_add_(0, segments, kept[:, None].to(x.dtype))[:size]
    divisor = rows.clamp(min=1)
    pivot = sums[0].scatter_add_(0, index, means)[:size].div_(divisor)
    distance = pivot.index_select(0, ids)
    torch.sub(means, distance, out=distance)
    squares = variances.addcmul_(distance, distance) if positions else distance * distance
    sums[1].scatter_add_(0, index, distance)
    sums[2].scatter_add_(0, index, squares)
    offset, variance = sums[1:, :size].div_(divisor)
    mean, variance = pivot + offset, variance.addcmul_(offset, offset, value=-1).clamp_(min=0)

    count = rows * math.prod(x.shape[i] for i in positions)
    after = moved(state, rows, Moments(count, mean, variance), parameters)

    enough = count >= parameters.min_samples
    mean = torch.where(enough, mean, state.mean)
    variance = torch.where(enough, variance, state.variance)
    if positions:
        return _Batch(mean, variance, enough, divisor, x, mean), after, spare
    origin = torch.where(enough, offset, mean - pivot)
    return _Batch(mean, variance, enough, divisor, distance, origin), after, squares


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, rest: tuple[Any, ...]) -> Tensor:
        ids, parameters, batch, spare, ctx.again = rest
        ctx.positions = positions = position_axes(x, parameters.axis)
        width = batch.variance + parameters.epsilon
        unit = (width * parameters.priors[:, None] if parameters.prior_scaling else width).rsqrt()
        slope = unit if gamma is None else unit * gamma
        if beta is None:
            intercept = -batch.origin * slope
        else:
            intercept = torch.addcmul(beta, batch.origin, slope, value=-1)
        scale = spread(slope.index_select(0, ids), positions)
        shift = spread(intercept.index_select(0, ids), positions)
        ctx.save_for_backward(x, gamma, beta, ids, width, unit, slope, scale, *batch)
        return torch.addcmul(shift, batch.source, scale, out=spare)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, beta, ids, width, unit, slope, scale, *rest = ctx.saved_tensors
        batch, positions = _Batch(*rest), ctx.positions
        if not (_is_final(dy) and is_plain(dy)):
            return *_by_autograd(ctx, [x, gamma, beta], batch, dy), None

        # Per context: the sum of dy, and of dy * (x - mean).
        product, sums = batch.source * dy, slope.new_zeros(2, *slope.shape)
        for total, values in zip(sums, (dy, product), strict=True):
            values = values.sum(positions) if positions else values
            total.scatter_add_(0, ids[:, None].expand_as(values), values)
        sums[1].addcmul_(batch.origin, sums[0], value=-1)

        dx = None
        if ctx.needs_input_grad[0]:
            # What x does through the mean and the variance is a line in x, too.
            line = sums * (slope * (batch.enough / batch.divisor))
            line[0].addcmul_(line[1].div_(width), batch.origin, value=-1)
            shift, tilt = (spread(part.index_select(0, ids), positions) for part in line)
            share = -1 / math.prod(x.shape[i] for i in positions)
            dx = torch.mul(dy, scale, out=product).addcmul_(batch.source, tilt, value=share)
            dx.add_(shift, alpha=share)
        sums[1].mul_(unit)
        is_shared = any(weight is not None and weight.ndim == 1 for weight in (gamma, beta))
        d_beta, d_gamma = sums.sum(1) if is_shared else sums
        return dx, None if gamma is None else d_gamma, None if beta is None else d_beta, None


def _is_final(gradient: Tensor) -> bool:
    """Whether a backward pass may work in place: no second derivative follows, and no vmap runs."""
    try:
        return not torch.is_grad_enabled() and gradient.untyped_storage() is not None
    except NotImplementedError:  # A batched gradient has no memory of its own.
        return False


def _by_autograd(ctx: Any, inputs: list[Tensor], batch: _Batch, dy: Tensor) -> list[Tensor | None]:
    """The gradients from the portable steps, which can be batched and differentiated again."""
    needed, nested = ctx.needs_input_grad[:3], torch.is_grad_enabled()
    with torch.enable_grad():
        # Views stop the gradient here, also where x itself depends on gamma.
        views: list[Tensor] = [None if value is None else value.view_as(value) for value in inputs]
        y = ctx.again(*views, batch.mean, batch.variance)
    wanted = [view for view, need in zip(views, needed, strict=True) if need]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=nested))
    return [next(found) if need else None for need in needed]

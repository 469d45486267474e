"""The usual training call in eager torch, with its gradient written out.

Eager torch pays for every kernel, and this takes a third as many as autograd does on the portable
steps of `normalization`. What depends only on the ids is worked out on the host. It computes the
same as those steps, and is tested against them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from keras_sbn.layers.sbn.equation import Parameters, Rates, State, moved, rates_of
from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes
from keras_sbn.ops.backends.torch import is_alone, is_plain, peek, spread

Stepwise = Callable[[Tensor, Parameters, State], tuple[Tensor, State]]


class _Batch(NamedTuple):
    """Each context's statistics in this batch; the moving ones where it has too few values."""

    mean: Tensor
    variance: Tensor
    share: Tensor  # (K, 1), each value's in these statistics: 1 / count, or 0 if they are moving
    source: Tensor  # x; at rank 2, its distance from a pivot
    origin: Tensor  # `mean`, measured as `source` is


def can_train(x: Tensor, parameters: Parameters) -> bool:
    """Whether the call runs in one process, and on ordinary tensors."""
    affine = [weight for weight in (parameters.gamma, parameters.beta) if weight is not None]
    return x.numel() > 0 and is_alone(x) and is_plain(x, *affine)


def train(
    x: Tensor, ids: Tensor, parameters: Parameters, state: State, stepwise: Stepwise
) -> tuple[Tensor, State]:
    """What `stepwise` gives, which runs only for non-finite rows and for rare derivatives."""
    with torch.no_grad():
        measured = _measure(x, ids, parameters, state)
    if measured is None:
        return stepwise(x, parameters, state)
    batch, after, spare = measured

    def again(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        affine = parameters._replace(gamma=gamma, beta=beta)
        return stepwise(x, affine, State(mean, variance, state.samples_seen))[0]

    gamma, beta = parameters.gamma, parameters.beta
    return _Normalize.apply(x, gamma, beta, (ids, parameters, batch, spare, again)), after


def _measure(
    x: Tensor, ids: Tensor, parameters: Parameters, state: State
) -> tuple[_Batch, State, Tensor] | None:
    """The batch's statistics, the state after it, and a spare tensor like x; None unless finite."""
    positions, (size, channels) = position_axes(x, parameters.axis), state.mean.shape
    if positions:
        means = x.mean(positions)  # torch sums in a cascade, so this needs no correction.
        spare = x - spread(means, positions)
        variances = spare.square_().mean(positions)
        magnitude = torch.addcmul(variances, means, means).sum()
    else:
        means, magnitude = x, torch.linalg.vector_norm(x)
    host: Any = peek([ids, state.samples_seen, magnitude.view(1)])
    if not math.isfinite(host[-1]):
        return None

    own, seen = host[: len(ids)].astype("int64"), host[len(ids) : -1]
    members = np.zeros(size, "int64")  # Any one of a context's rows serves as its pivot.
    members[own] = np.arange(len(own))
    rows: Any = np.bincount(own, minlength=size).astype("float64")
    count = rows * math.prod(x.shape[i] for i in positions)
    enough = count >= parameters.min_samples
    rates: Any = rates_of(seen, rows, count, parameters, np)
    columns = np.array([rows, 1 / np.maximum(rows, 1), enough / np.maximum(count, 1), *rates])
    rows, per_row, share, *rates = torch.from_numpy(columns[:, :, None]).to(means).unbind()

    pivot = means.index_select(0, torch.from_numpy(members).to(x.device))
    distance = pivot.index_select(0, ids)
    torch.sub(means, distance, out=distance)
    squares = variances.addcmul_(distance, distance) if positions else distance * distance
    offset = x.new_zeros(size, channels).index_add_(0, ids, distance).mul_(per_row)
    variance = x.new_zeros(size, channels).index_add_(0, ids, squares).mul_(per_row)
    mean, variance = pivot + offset, variance.addcmul_(offset, offset, value=-1).clamp_(min=0)
    after = moved(state, rows, mean, variance, Rates(*rates))

    if not enough[own].all():
        is_own = share > 0
        offset = torch.where(is_own, offset, state.mean - pivot)
        mean = torch.where(is_own, mean, state.mean)
        variance = torch.where(is_own, variance, state.variance)
    if positions:
        return _Batch(mean, variance, share, x, mean), after, spare
    return _Batch(mean, variance, share, distance, offset), after, squares


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, rest: tuple[Any, ...]) -> Tensor:
        ids, parameters, batch, spare, ctx.again = rest
        ctx.positions = positions = position_axes(x, parameters.axis)
        # An absent context has a variance of 0, which must not be divided by if epsilon is 0 too.
        width = batch.variance + (parameters.epsilon or torch.finfo(x.dtype).tiny ** 0.5)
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
        product = batch.source * dy
        d_shift, d_scale = (
            torch.zeros_like(slope).index_add_(0, ids, part.sum(positions) if positions else part)
            for part in (dy, product)
        )
        d_scale.addcmul_(batch.origin, d_shift, value=-1)

        dx = None
        if ctx.needs_input_grad[0]:
            # What x does through the mean and the variance is a line in x, too.
            weight = slope * batch.share
            tilt = (d_scale * weight).div_(width)
            shift = weight.mul_(d_shift).addcmul_(tilt, batch.origin, value=-1)
            tilt, shift = (spread(part.index_select(0, ids), positions) for part in (tilt, shift))
            dx = (
                torch.mul(dy, scale, out=product).addcmul_(batch.source, tilt, value=-1).sub_(shift)
            )
        d_gamma = None if gamma is None else d_scale.mul_(unit).sum_to_size(gamma.shape)
        return dx, d_gamma, None if beta is None else d_shift.sum_to_size(beta.shape), None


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

"""Rows of unknown context: the contexts' lines, mixed by how likely each context makes the row."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_sbn.layers.sbn.context import Context, usable_contexts
from keras_sbn.layers.sbn.equation import Lines, Parameters, State, lines_of, mix
from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.moments import Moments

# A guess takes K x C values per row. Above this many, only the unknown rows are guessed, in blocks.
_LARGE_TABLE = 2**13
_BLOCK_VALUES = 2**20
_BLOCK_ROWS = 16


class Gaussians(NamedTuple):
    """Each context's moving statistics, as a diagonal Gaussian."""

    standardize: Lines  # To mean 0 and variance 1. Unlike a variance, its slope fits in float16.
    priors: Tensor
    usable: Tensor  # (K,) bool


def gaussians_of(parameters: Parameters, state: State) -> Gaussians:
    """All that a guess needs to know of the moving statistics."""
    bare = parameters._replace(gamma=None, beta=None, prior_scaling=False)
    standardize = lines_of(state.mean, state.variance, bare)
    return Gaussians(standardize, parameters.priors, usable_contexts(state.samples_seen))


def guessed_lines(
    samples: Moments, context: Context, lines: Lines, beta: Tensor | None, gaussians: Gaussians
) -> Lines:
    """The line of each row that is not known, from the contexts' `lines`."""
    samples = Moments(*(None if part is None else backend.stop_gradient(part) for part in samples))
    is_costly = math.prod(lines.slope.shape) > _LARGE_TABLE
    if is_costly and context.memberships is None and backend.can_loop(samples.mean):
        return _in_blocks(samples, ~context.known, lines, gaussians)
    weights = _posterior(samples, gaussians)
    if context.memberships is not None:
        # A context never seen hands its share of the row to the posterior.
        usable = gaussians.usable
        lost = ops.sum(backend.where(usable, 0.0, context.memberships), axis=1, keepdims=True)
        share = backend.where(context.valid[:, None], lost, 1.0)
        weights = share * weights + backend.where(usable, context.memberships, 0.0)
    return mix(lines, weights, beta)


def _posterior(samples: Moments, gaussians: Gaussians) -> Tensor:
    """`p(k | x)`, `(N, K)`."""
    slope, intercept = gaussians.standardize
    # Expanding this square into matrix products would cancel every digit at a large mean.
    squares = ops.square(ops.expand_dims(samples.mean, 1) * slope + intercept)
    if samples.variance is not None:
        squares = squares + ops.square(ops.expand_dims(backend.sqrt(samples.variance), 1) * slope)
    terms = ops.log(slope) - 0.5 * squares
    if samples.count is not None:
        terms = terms * ops.expand_dims(samples.count, 1)
    log_likelihood = backend.where(gaussians.usable, ops.sum(terms, axis=2), -math.inf)
    # The maximum goes first, so that the priors are not lost in the rounding of a huge sum.
    odds = ops.exp(log_likelihood - ops.max(log_likelihood, axis=1, keepdims=True))
    odds = odds * gaussians.priors
    return backend.stop_gradient(odds / ops.sum(odds, axis=1, keepdims=True))


def _in_blocks(samples: Moments, wanted: Tensor, lines: Lines, gaussians: Gaussians) -> Lines:
    """The `wanted` rows' lines, a few rows at a time. The others cost next to nothing."""
    size, channels = lines.slope.shape
    block = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // (size * channels)))
    constant = Lines(*map(backend.stop_gradient, lines))
    order = ops.argsort(ops.cast(~wanted, "float32"))
    last = ops.shape(wanted)[0] - 1

    def step(start: Any, results: list[Tensor]) -> list[Tensor]:
        rows = backend.gather(order, ops.minimum(ops.arange(block, dtype="int32") + start, last))
        few = Moments(*(None if part is None else backend.gather(part, rows) for part in samples))
        weights = _posterior(few, gaussians)
        pairs = zip(results, (weights, *mix(constant, weights, None)), strict=True)
        return [
            ops.scatter_update(old, rows[:, None], ops.cast(new, old.dtype)) for old, new in pairs
        ]

    blank = ops.zeros_like(samples.mean)
    results = [ops.repeat(blank[:, :1], size, axis=1), blank, blank]
    weights, *mixed = backend.loop(ops.sum(ops.cast(wanted, "int32")), block, step, results)
    # The loop has no gradient. Each product has the right one, and is 0 at any precision.
    parts = zip(mixed, lines, constant, strict=True)
    return Lines(*(value + ops.matmul(weights, part - fixed) for value, part, fixed in parts))

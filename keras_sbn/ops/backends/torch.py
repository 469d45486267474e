"""torch. Eager calls get fused, in-place passes over x; tracers get the portable ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import ops
from torch import distributed
from torch.autograd import forward_ad

from keras_sbn.ops import Tensor
from keras_sbn.ops.axes import position_axes
from keras_sbn.ops.backends import portable
from keras_sbn.ops.backends.portable import Result


def is_concrete(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_meta)


def require(ok: Tensor, message: str, value: Tensor) -> Tensor:
    return portable.require(ok, message, value) if is_concrete(ok) else value


def only_if(needed: Tensor, general: Callable[[], Result], usual: Callable[[], Result]) -> Result:
    # A branch would break a compiled graph and copy `needed` to the host.
    return usual() if is_concrete(needed) and not needed else general()


class _SumOverReplicas(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverReplicas.apply(gradient)


def sum_over_replicas(values: Sequence[Tensor]) -> Sequence[Tensor]:
    if not (distributed.is_available() and distributed.is_initialized()) or values[0].is_meta:
        return values
    total = _SumOverReplicas.apply(torch.cat([value.flatten() for value in values]))
    parts = total.split([value.numel() for value in values])
    return [part.view_as(value) for part, value in zip(parts, values, strict=True)]


def snapshot(variable: Tensor, dtype: str) -> Tensor:
    # Assignment works in place, on memory that the backward pass may still need.
    return ops.convert_to_tensor(variable).to(getattr(torch, dtype), copy=True)


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return torch.where(condition, yes, no)


def finite_rows(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach(), dim=1) < torch.inf


def gather(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids)


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    index = ids.long()[:, None].expand_as(rows)
    return rows.new_zeros(size + 1, rows.shape[1]).scatter_add(0, index, rows)[:size]


def _spread(values: Tensor, positions: tuple[int, ...]) -> Tensor:
    for position in positions:
        values = values.unsqueeze(position)
    return values


class _Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pivot: Tensor, positions: tuple[int, ...]) -> Tensor:
        pivot = _spread(pivot, positions)
        centred = x - pivot
        total = centred.sum(positions)
        # Squaring in place and subtracting again is cheaper than a second buffer.
        squares = centred.square_().sum(positions)
        torch.sub(x, pivot, out=centred)
        ctx.positions = positions
        ctx.save_for_backward(centred)
        return centred, total, squares

    @staticmethod
    def backward(ctx: Any, d_centred: Tensor, d_total: Tensor, d_squares: Tensor) -> Tensor:
        (centred,) = ctx.saved_tensors
        slope, offset = _spread(2 * d_squares, ctx.positions), _spread(d_total, ctx.positions)
        if torch.is_grad_enabled():  # A second derivative will follow.
            return d_centred + centred * slope + offset, None, None
        return d_centred.addcmul_(centred, slope).add_(offset), None, None


class _ScaleAndShift(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, positions: tuple[int, ...]
    ) -> Tensor:
        ctx.positions = positions
        ctx.save_for_backward(x, scale)
        return (x * _spread(scale, positions)).add_(_spread(shift, positions))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        x, scale = ctx.saved_tensors
        product = x * dy
        d_scale = product.sum(ctx.positions)
        spare = None if torch.is_grad_enabled() else product
        dx = torch.mul(dy, _spread(scale, ctx.positions), out=spare)
        return dx, d_scale, dy.sum(ctx.positions), None


def _is_plain(*tensors: Tensor) -> bool:
    """False under tracing, `torch.func` and forward-mode gradients, which need ordinary ops."""
    return all(
        is_concrete(x)
        and torch.func.debug_unwrap(x) is x
        and forward_ad.unpack_dual(x).tangent is None
        for x in tensors
    )


def centre(x: Tensor, pivot: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    if not _is_plain(x, pivot):
        return portable.centre(x, pivot, axis)
    return _Centre.apply(x, pivot, position_axes(x, axis))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, axis: int) -> Tensor:
    if not _is_plain(x, scale, shift):
        return portable.scale_and_shift(x, scale, shift, axis)
    return _ScaleAndShift.apply(x, scale, shift, position_axes(x, axis))

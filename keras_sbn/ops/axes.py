"""Moving between a tensor of any rank and its values per sample and channel."""

from keras import ops

from keras_sbn.ops import Tensor


def position_axes(x: Tensor, axis: int) -> tuple[int, ...]:
    """Every axis of `x` but the batch's and the channels'."""
    rank = len(x.shape)
    return tuple(i for i in range(1, rank) if i != axis % rank)


def spread(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Gives `(N, C)` values the axes to broadcast against `x`."""
    for position in position_axes(x, axis):
        values = ops.expand_dims(values, position)
    return values

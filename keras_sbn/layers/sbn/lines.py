"""Within a sample and channel the layer is a straight line. These make and combine such lines."""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend
from keras_sbn.ops.tables import Parameters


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

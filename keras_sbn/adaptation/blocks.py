"""The layer's training maths for a batch that is a few equal blocks of one context each.

A reshape then separates the contexts, so nothing is summed by id or looked up by row. No moving
average is kept either, since `fit` measures the statistics. So a step costs what batch
normalization's does, however many contexts there are.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_sbn.contexts.id_input import SBN
from keras_sbn.contexts.table import Table
from keras_sbn.ops import Tensor, backend
from keras_sbn.runtime import internals, processes
from keras_sbn.runtime.interception import watch


def normalize_blocks(layer: SBN, x: Tensor, ids: Tensor, blocks: int) -> Tensor:
    """What `layer` returns in training, if the `ids` are known and change only between blocks."""
    shape, axis = ops.shape(x), layer.axis % len(x.shape)
    ids = ops.reshape(backend.cast(ids, "int32"), (blocks, -1))[:, 0]
    x = ops.reshape(x, (blocks, -1, *shape[axis:]))
    positions = (1, *range(3, len(x.shape)))
    shares = _shares(ids, ops.dtype(x))

    def average(values: Tensor) -> Tensor:
        means = ops.mean(values, positions)
        # Not a matrix product, which a GPU may run at reduced precision.
        return means if shares is None else ops.sum(shares * means, axis=1)

    def spread(values: Tensor) -> Tensor:
        return values[(..., None, slice(None), *[None] * (len(x.shape) - 3))]

    centred = x - spread(average(x))
    slope, beta = slope_and_beta(layer, average(centred * centred), ids)
    y = centred * spread(slope)
    return ops.reshape(y + spread(beta) if layer.center else y, shape)


def slope_and_beta(layer: SBN, variance: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The layer is `slope * (x - mean) + beta`. `variance` has a row for each of `ids`."""

    def own(weight: Tensor, is_table: bool = layer.per_context_affine) -> Tensor:
        values = backend.read(weight, ops.dtype(variance))
        return backend.gather(values, ids) if is_table else values

    spread = variance + layer.epsilon
    if layer.prior_scaling:
        spread = spread * own(layer.priors, True)[:, None]
    slope = (own(layer.gamma) if layer.scale else 1.0) / backend.sqrt(spread)
    return slope, own(layer.beta) if layer.center else 0.0


def _shares(ids: Tensor, dtype: str) -> Tensor | None:
    """How much each block counts in each block's statistics. None if all are of other contexts."""
    if (known := backend.peek([ids])) is not None and len(set(known.tolist())) == len(known):
        return None
    same = ops.cast(ops.equal(ids[:, None], ids), dtype)
    return (same / ops.sum(same, axis=1, keepdims=True))[:, :, None]


class Steps:
    """What the training step of a `ContextModel` is compiled for, and what it has found.

    Attributes:
        blocks: The number of blocks in each batch and their rows, or None for any batches.
        pools: Whether a share of each batch trains the pooled context.
        trained: The layers that were called in training mode.
        is_in_blocks: Whether a step on blocks is running or being traced.
    """

    def __init__(self, table: Table) -> None:
        self._layers = set(table.contexts.layers)
        self.blocks: tuple[int, int] | None = None
        self.pools, self.is_in_blocks = True, False
        self.trained: set[SBN] = set()

    def around(self, step: Callable[..., Any], scope: Callable[[], Any]) -> Callable[..., Any]:
        """Keras's `train_step`, inside `scope()` and with the maths for blocks where it applies."""
        blocks = self.blocks if processes.rank_and_count()[1] == 1 else None

        def stand_in(layer: SBN, x: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor | None:
            if layer not in self._layers:  # Its contexts come from elsewhere.
                return None
            self.trained.add(layer)
            if blocks is None or mask is not None or layer.min_samples > blocks[1]:
                return None
            # Replicas pool their rows, and torch may recompute a call outside this step.
            if not backend.is_alone(x) or internals.remat_phase() is not None:
                return None
            return normalize_blocks(layer, x, ids, blocks[0])

        def train_step(*arguments: Any) -> Any:
            self.is_in_blocks = blocks is not None
            try:
                with scope(), watch(stand_in, only_training=True):
                    return step(*arguments)
            finally:
                self.is_in_blocks = False

        return train_step

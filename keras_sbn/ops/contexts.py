"""The forms that a context takes: ids, -1, `None` and soft memberships."""

from typing import NamedTuple

from keras import ops

from keras_sbn.ops import Tensor, backend

UNKNOWN = -1
MEMBERSHIP_TOLERANCE = 0.01


class Context(NamedTuple):
    """A batch's contexts, safe to compute with. A row that is not `valid` is not `known` either."""

    ids: Tensor | None  # (N,) int32, 0 where not known
    memberships: Tensor | None  # (N, K), 0 where not known
    known: Tensor  # (N,) bool
    valid: Tensor  # (N,) bool


def read_context(context: Tensor | None, x: Tensor, num_contexts: int) -> Context:
    """Sorts the rows of `context`, whose shape is already checked, into known, unknown and bad."""
    if context is None:
        first = x[(slice(None),) + (0,) * (len(x.shape) - 1)]
        context = ops.zeros_like(first, dtype="int32") + UNKNOWN
    if len(context.shape) == 2:
        if num_contexts > 1 and context.shape[1] == num_contexts:
            return _read_memberships(ops.cast(context, x.dtype))
        context = ops.squeeze(context, 1)
    return _read_ids(context, num_contexts)


def _read_ids(ids: Tensor, num_contexts: int) -> Context:
    if backend.surely_within(ids, num_contexts):
        every = ids >= 0
        return Context(ids, None, every, every)
    dtype = ops.dtype(ids)
    if dtype not in ("int32", "float64"):
        # Unlike int32, float32 cannot wrap a huge id into the valid range.
        ids = ops.cast(ids, "float32")
    known = (ids >= 0) & (ids < num_contexts)
    if dtype != "int32":
        known = known & ops.equal(ids, ops.floor(ids))
    valid = known | (ids == UNKNOWN)
    return Context(ops.cast(backend.where(known, ids, 0), "int32"), None, known, valid)


def _read_memberships(memberships: Tensor) -> Context:
    sums_to_one = ops.abs(ops.sum(memberships, 1) - 1.0) <= MEMBERSHIP_TOLERANCE
    valid = sums_to_one & ops.all(memberships >= 0, axis=1)
    return Context(None, backend.where(valid[:, None], memberships, 0.0), valid, valid)

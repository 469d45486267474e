"""The forms that a context takes: ids, -1, `None` and soft memberships."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_sbn.ops import Tensor, backend

UNKNOWN = -1
MEMBERSHIP_TOLERANCE = 0.01


class Context(NamedTuple):
    """A batch's contexts, safe to compute with. A row that is not `valid` is not `known` either.

    The last two are Python booleans once they have been read. `known` and `valid` may then be
    None, for every row.
    """

    ids: Tensor | None  # (N,) integers, 0 where not known
    memberships: Tensor | None  # (N, K), 0 where not valid
    known: Tensor  # (N,) bool
    valid: Tensor  # (N,) bool
    all_known: Tensor | bool
    all_valid: Tensor | bool


def read_context(
    context: Tensor | None, x: Tensor, num_contexts: int, samples_seen: Tensor | None = None
) -> Context:
    """Sorts the rows of `context`, whose shape is already checked, into known, unknown and bad.

    Given `samples_seen`, a row is known only if its contexts have statistics.
    """
    if context is None:
        first = x[(slice(None),) + (0,) * (len(x.shape) - 1)]
        context = ops.zeros_like(first, dtype="int32") + UNKNOWN
    if len(context.shape) == 2:
        if num_contexts > 1 and context.shape[1] == num_contexts:
            return _read_memberships(ops.cast(context, x.dtype), samples_seen)
        context = ops.squeeze(context, 1)
    return _read_ids(context, num_contexts, samples_seen)


def usable_contexts(samples_seen: Tensor) -> Tensor:
    """The contexts that have statistics; all of them while none has been seen."""
    seen = samples_seen > 0
    return seen | backend.all_true(~seen)


def _read_ids(ids: Tensor, num_contexts: int, samples_seen: Tensor | None) -> Context:
    if _known_on_host(ids, num_contexts, samples_seen):
        return Context(backend.cast(ids, "int64"), None, None, None, True, True)
    dtype = ops.dtype(ids)
    if dtype not in ("int32", "float64"):
        # Unlike int32, float32 cannot wrap a huge id into the valid range.
        ids = ops.cast(ids, "float32")
    known = (ids >= 0) & (ids < num_contexts)
    if dtype != "int32":
        known = known & ops.equal(ids, ops.floor(ids))
    valid = known | (ids == UNKNOWN)
    ids = ops.cast(backend.where(known, ids, 0), "int32")
    if samples_seen is not None:
        known = known & backend.gather(usable_contexts(samples_seen), ids)
    return Context(ids, None, known, valid, *_judge(known, valid))


def _read_memberships(memberships: Tensor, samples_seen: Tensor | None) -> Context:
    sums_to_one = ops.abs(ops.sum(memberships, 1) - 1.0) <= MEMBERSHIP_TOLERANCE
    known = valid = sums_to_one & ops.all(memberships >= 0, axis=1)
    if samples_seen is not None:
        known = known & ops.all(usable_contexts(samples_seen) | (memberships <= 0), axis=1)
    memberships = backend.where(valid[:, None], memberships, 0.0)
    return Context(None, memberships, known, valid, *_judge(known, valid))


def _judge(known: Tensor, valid: Tensor) -> tuple[Tensor | bool, Tensor | bool]:
    """Whether all rows are known, and whether all are valid."""
    all_known = backend.all_true(known)
    if not backend.is_concrete(all_known):
        return all_known, backend.all_true(valid)
    return (True, True) if all_known else (False, bool(backend.all_true(valid)))


def _known_on_host(ids: Tensor, num_contexts: int, samples_seen: Tensor | None) -> bool:
    """Whether a single copy to the host shows every row known, where that saves time."""
    values = backend.peek([ids] if samples_seen is None else [ids, samples_seen])
    if values is None:
        return False
    given, seen = values[: len(ids)], values[len(ids) :] > 0
    if not ((given >= 0) & (given < num_contexts) & (given == np.floor(given))).all():
        return False
    return bool(not seen.any() or seen[given.astype("int64")].all())

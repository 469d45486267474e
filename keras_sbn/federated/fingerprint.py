"""Recognizes a client's training data, so that a run is not resumed on other data."""

import hashlib
from typing import Any

import keras
import numpy as np

from keras_sbn.federated.client import Client
from keras_sbn.runtime.host import to_host
from keras_sbn.runtime.streaming import is_data_set, whole_batches

# The arrays that make up a sparse or ragged tensor, in SciPy, JAX and TensorFlow.
_PARTS = ("indices", "indptr", "row_splits", "data", "values")


def fingerprint(client: Client) -> list[str]:
    """The client's count of samples, and a digest of each of its inputs and targets.

    A data set is read twice. What differs between the passes, as augmented images do, gets "".
    """
    if is_data_set(client.x):
        first, second = _digests_of_rows(client.x), _digests_of_rows(client.x)
        digests = [f"{a:x}" if a == b else "" for a, b in zip(first, second, strict=False)]
    else:
        digests = [f"{_digest(x):x}" for x in _arrays((client.x, client.y, client.sample_weight))]
    return [str(client.num_samples), *digests]


def differ(first: list[str], second: list[str]) -> bool:
    """Whether two fingerprints are known to be of different data."""
    if len(first) != len(second):
        return True
    return any(a and b and a != b for a, b in zip(first, second, strict=True))


def _digests_of_rows(data: Any) -> list[int]:
    """For each array in the batches, a sum over its rows, which shuffling does not change."""
    sums: dict[int, int] = {}
    for batch in whole_batches(data, "x"):
        for index, x in enumerate(_arrays(batch)):
            rows = [x] if _is_composite(x) else np.atleast_1d(to_host(x))
            sums[index] = sums.get(index, 0) + sum(map(_digest, rows))
    return list(sums.values())


def _digest(x: Any) -> int:
    if _is_composite(x):
        x = [_digest(getattr(x, name)) for name in _PARTS if hasattr(x, name)]
    x = to_host(x)
    content = repr(x.tolist()).encode() if x.dtype == object else x.ravel().view("uint8").data
    digest = hashlib.sha256(repr(x.shape).encode())
    digest.update(content)
    return int.from_bytes(digest.digest()[:16], "big")


def _arrays(structure: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(structure) if x is not None]


def _is_composite(x: Any) -> bool:
    return hasattr(x, "indptr") or type(x).__name__ in ("SparseTensor", "RaggedTensor", "BCOO")

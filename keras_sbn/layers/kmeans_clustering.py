"""k-means on a stream of rows, in bounded memory, with one result for all processes."""

import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
from keras import ops

from keras_sbn.arguments import check_integer
from keras_sbn.ops import Tensor
from keras_sbn.runtime import processes, streaming
from keras_sbn.runtime.sampling import Sample

_NUM_STARTS = 10
# The default sample: this many rows, fewer if they are wide, but enough for every cluster.
_SAMPLE_ROWS = 10_000
_SAMPLE_VALUES = 2**24
_SAMPLE_ROWS_A_CLUSTER = 32
# Centroids are taken a few at a time: enough to fill about this many values per row...
_VALUES_A_ROW = 1024
# ...and more only where the graph would otherwise hold more blocks than this.
_MAX_BLOCKS = 32


def nearest_centroid(rows: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """The int32 index of the centroid nearest to each row, and whether its distances are finite.

    `rows` is (N, D) and `centroids` (K, D). Differences are squared as they are. Expanding the
    square into a matrix product would cancel at a large mean, and round to TF32 on a GPU.
    """
    num_centroids, width = centroids.shape
    if isinstance(rows.shape[0], int) and rows.shape[0] == 0:  # Keras refuses an empty minimum.
        return ops.zeros((0,), "int32"), ops.zeros((0,), "bool")
    block = max(_VALUES_A_ROW // width, math.ceil(num_centroids / _MAX_BLOCKS))
    rows = ops.expand_dims(rows, 1)
    blocks = []
    for start in range(0, num_centroids, block):
        difference = rows - centroids[start : min(start + block, num_centroids)]
        blocks.append(ops.sum(difference * difference, axis=2))
    distances = ops.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
    # A sum carries NaN through on every runtime, and a minimum does not.
    finite = ops.abs(ops.sum(distances, axis=1)) < math.inf
    # Not `ops.argmin`: on TensorFlow it holds a bit cast, which does not export to ONNX.
    is_nearest = distances <= ops.min(distances, axis=1, keepdims=True)
    indices = ops.arange(0, num_centroids, 1, dtype="float32")  # jax2onnx needs all three bounds.
    ids = ops.where(is_nearest, indices, num_centroids - 1.0)
    return ops.cast(ops.min(ids, axis=1), "int32"), finite


def check_options(seed: int | None, sample_size: int | None) -> None:
    if seed is not None:
        check_integer("seed", seed, 0, 2**32 - 1)
    if sample_size is not None:
        check_integer("sample_size", sample_size, 1)


def cluster(
    read: Callable[[], Iterable[np.ndarray]],
    num_contexts: int,
    *,
    subject: str,
    one_shot: bool,
    seed: int | None,
    sample_size: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centroids (K, D) and the share of the rows that is nearest to each (K,).

    Runs scikit-learn's `KMeans` on a uniform sample, which is all the rows if they fit in it.
    Every process must call this, each with its own rows.

    Args:
        read: Returns this process's rows, in float batches of shape (N, D).
        num_contexts: K.
        subject: Names the rows in errors.
        one_shot: Whether `read` works only once. The shares are then those of the sample.
        seed: None draws one from NumPy's global generator.
        sample_size: The most rows to hold. None picks a number from K and D.
    """
    rank, _ = processes.rank_and_count()
    seed = int(np.random.randint(2**31)) if seed is None else seed

    def capacity(rows: np.ndarray) -> int:
        default = min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.shape[1])
        return sample_size or max(default, _SAMPLE_ROWS_A_CLUSTER * num_contexts)

    sample = Sample(lambda numbered: capacity(numbered[0]), [seed, rank])

    def draw() -> tuple[int, bool]:
        for rows in read():
            _check_finite(rows, sample.seen, subject)
            sample.add((rows, sample.seen + np.arange(len(rows))))
        return sample.seen, one_shot

    sizes, one_shots = zip(*processes.gather(draw), strict=True)
    total, (own, numbers) = sum(sizes), sample.rows()
    # Each process gives in proportion to its rows, and in their order, on which k-means depends.
    quota = math.ceil(capacity(own) * sample.seen / total)
    parts = processes.gather(lambda: own[np.argsort(numbers[:quota])])
    sampled = sum(len(part) for part in parts) < total
    if sampled:
        subject += f" (a sample of its {total} rows; a larger `sample_size` keeps more)"

    # One process decides, since k-means need not round alike on two machines.
    centroids = processes.gather(
        lambda: np.empty(0) if rank else _kmeans(parts, num_contexts, seed)
    )[0]

    def count() -> np.ndarray:
        if sampled and not any(one_shots):
            return _count_nearest(read(), centroids)
        return _count_nearest(streaming.batches(parts[rank]), centroids)

    counts = np.sum(processes.gather(count), axis=0)
    if (filled := np.count_nonzero(counts)) < num_contexts:
        raise ValueError(
            f"`num_contexts` must not exceed the number of distinct rows in {subject}, or a "
            f"cluster would be empty. Received: {num_contexts=} and {filled} distinct rows"
        )
    return centroids, counts / counts.sum()


def match_ids(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The order of the `new` centroids in which they have moved least from the `old` ones."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    return linear_sum_assignment(cdist(old, new, "sqeuclidean"))[1]


def _check_finite(rows: np.ndarray, first_row: int, subject: str) -> None:
    if len(bad := np.argwhere(~np.isfinite(rows))):
        row, column = bad[0]
        raise ValueError(
            f"The rows to cluster must hold no NaN or inf, but row {first_row + row} of {subject} "
            f"holds {rows[row, column]} at feature {column}. Impute or drop missing values."
        )


def _kmeans(parts: list[np.ndarray], num_contexts: int, seed: int) -> np.ndarray:
    # Imported here because it takes a second, which a program that only predicts need not pay.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # scikit-learn expands the square, which float32 cannot bear when clusters lie far apart.
    rows = np.concatenate(parts, dtype="float64")
    kmeans = KMeans(
        min(num_contexts, len(rows)), n_init=_NUM_STARTS, random_state=seed, copy_x=False
    )
    with warnings.catch_warnings():
        # It warns of empty clusters, which the caller turns into an error.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return kmeans.fit(rows).cluster_centers_.astype(parts[0].dtype)


def _count_nearest(batches: Iterable[np.ndarray], centroids: np.ndarray) -> np.ndarray:
    """Counts with the layer's own arithmetic, so that the shares are those it will produce."""
    counts = np.zeros(len(centroids), "int64")
    centroids = ops.convert_to_tensor(centroids)
    for rows in batches:
        ids, finite = nearest_centroid(ops.convert_to_tensor(rows), centroids)
        if not ops.convert_to_numpy(finite).all():
            raise ValueError(
                f"The squared distances between the rows to cluster must be finite in "
                f"{rows.dtype}. Rescale them. Received: values up to {np.abs(rows).max():g}"
            )
        counts += np.bincount(ops.convert_to_numpy(ids), minlength=len(counts))
    return counts

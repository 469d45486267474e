"""Contexts found by k-means, for data that comes without any."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.arguments import check_integer
from keras_sbn.layers.kmeans_clustering import check_options, cluster, match_ids, nearest_centroid
from keras_sbn.ops import Tensor
from keras_sbn.ops.backend import on_all_replicas, require
from keras_sbn.runtime import streaming
from keras_sbn.runtime.internals import is_inferring_shapes

# Out of range for any number of contexts, and not -1, which would pass for "unknown".
_INVALID_ID = -2


@keras.saving.register_keras_serializable(package="keras_sbn")
class KMeansAssignment(keras.layers.Layer):
    """Gives each row the id of its nearest centroid, as int32 of shape `(N,)`:

        context = argmin over k of ||features - centroids[k]||^2

    Each row's features are flattened first. Fit the layer with the `KMeansContexts` callback or
    with `adapt`. It raises while it is unfitted, and for a row that holds NaN or inf. Compiled
    code that cannot raise gives those rows the invalid id -2, for which SBN returns NaN. No
    gradient passes through it. Distances are in float32, also under mixed precision.

    Args:
        num_contexts: The number of clusters, K.

    Call arguments:
        inputs: One tensor of any rank, whose sizes are fixed except the batch's.
        training: In training, a row that is not finite raises on every replica.

    Attributes:
        centroids: A weight of shape `(K, number of features)`.
        shares: A weight of shape `(K,)`: each cluster's share of the rows, or 0 until fitted.

    Example:
        ```python
        import numpy as np
        from keras_sbn import KMeansAssignment, SupervisedBatchNormalization

        features = np.array([[0.0], [0.1], [0.2], [5.0]])
        assignment = KMeansAssignment(2)
        assignment.adapt(features, seed=0)
        context = assignment(features)
        norm = SupervisedBatchNormalization(2, priors=assignment.shares.numpy())
        y = norm([features, context])
        ```

    Reference:
        - [Supervised Batch Normalization](https://arxiv.org/abs/2405.17027)
    """

    def __init__(self, num_contexts: int, **kwargs: Any) -> None:
        # Half precision would move rows across the boundaries between clusters.
        super().__init__(**{**kwargs, "autocast": False})
        self.num_contexts = check_integer("num_contexts", num_contexts, 1)
        self._precision = "float64" if self.variable_dtype == "float64" else "float32"

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if not input_shape or not all(isinstance(n, int) and n > 0 for n in input_shape[1:]):
            raise ValueError(
                f"KMeansAssignment '{self.name}' must be fed one tensor whose sizes are fixed, "
                "except the batch's. Pool or resize the features, and concatenate several. "
                f"Received: input_shape={input_shape}"
            )
        self.input_spec = keras.InputSpec(
            shape=(None, *input_shape[1:]), allow_last_axis_squeeze=True
        )
        width = math.prod(n or 0 for n in input_shape[1:])
        state = {"initializer": "zeros", "dtype": self._precision, "trainable": False}
        self.centroids = self.add_weight(
            name="centroids", shape=(self.num_contexts, width), autocast=False, **state
        )
        # Also tells whether the layer is fitted: a Python flag would be frozen into traced code.
        self.shares = self.add_weight(
            name="shares", shape=(self.num_contexts,), autocast=False, **state
        )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        centroids = ops.convert_to_tensor(self.centroids)
        rows = ops.reshape(ops.cast(inputs, self._precision), (-1, centroids.shape[1]))
        ids, finite = nearest_centroid(ops.stop_gradient(rows), centroids)
        if is_inferring_shapes():
            return ids
        fitted = ops.sum(self.shares) > 0
        ids = require(
            fitted,
            f"KMeansAssignment '{self.name}' is not fitted. Pass `KMeansContexts(x_train)` to "
            "`fit` as a callback, or call the layer's `adapt(features)`.",
            ids,
        )
        all_finite = ops.all(finite)
        if training:
            # A replica that raised alone would leave the others waiting.
            all_finite = on_all_replicas(all_finite)
        ids = require(
            all_finite,
            f"KMeansAssignment '{self.name}' must be fed finite features. Received: a row that "
            "holds NaN or inf, or whose squared distances overflow.",
            ids,
        )
        return ops.where(ops.logical_and(finite, fitted), ids, _INVALID_ID)

    def adapt(
        self, features: Any, *, seed: int | None = None, sample_size: int | None = None
    ) -> None:
        """Fits the centroids and shares, replacing any that the layer has.

        Each new cluster then takes the id of the old one nearest to it, so the ids stay with their
        statistics. It sets no layer's priors. In a job with several processes, each must call this,
        and may pass its own shard. Under a `tf.distribute` strategy, adapt an unbuilt layer in its
        scope.

        Args:
            features: What the layer is fed, in any form that `Model.predict` takes.
            seed: Makes the clusters repeatable. None draws from NumPy's global generator.
            sample_size: The most rows to hold in memory and give to k-means. By default 10,000,
                or fewer if they are wide. Longer data is sampled uniformly.
        """
        check_options(seed, sample_size)
        shape = self.input_spec.shape[1:] if self.built else None

        def read() -> Iterator[np.ndarray]:
            nonlocal shape
            for batch in streaming.batches(features, argument="features"):
                arrays = keras.tree.flatten(batch)
                if len(arrays) != 1 or arrays[0].dtype.kind in "OSU" or not arrays[0].size:
                    received = [f"{x.dtype} {x.shape}" for x in arrays if x is not None]
                    raise ValueError(
                        f"`features` must be one array of numbers. Received: batches of {received}"
                    )
                rows = arrays[0]
                shape = rows.shape[1:] if shape is None else shape
                if rows.shape[1:] not in (shape, (*shape, 1)) and (*rows.shape[1:], 1) != shape:
                    raise ValueError(
                        f"The rows of `features` must have shape {shape}, which is what "
                        f"KMeansAssignment '{self.name}' is fed. Received: {rows.shape[1:]}"
                    )
                yield rows.reshape(len(rows), -1).astype(self._precision)

        centroids, shares = cluster(
            read,
            self.num_contexts,
            subject="`features`",
            one_shot=streaming.is_one_shot(features),
            seed=seed,
            sample_size=sample_size,
        )
        if not self.built:
            self.build((None, *(shape or ())))
        old_centroids, old_shares = self.get_weights()
        order = match_ids(old_centroids, centroids) if old_shares.any() else slice(None)
        self.set_weights([centroids[order], shares[order]])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None]:
        return (input_shape[0],)

    def compute_output_spec(
        self, inputs: keras.KerasTensor, training: bool | None = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape[:1], dtype="int32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_contexts": self.num_contexts}

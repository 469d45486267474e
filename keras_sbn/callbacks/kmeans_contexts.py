"""Fits a model's `KMeansAssignment` layers before training."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.arguments import check_integer
from keras_sbn.contexts.id_input import SBN, noting_contexts
from keras_sbn.graph.finding import find_layers
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.kmeans_clustering import check_options, cluster
from keras_sbn.ops import Tensor
from keras_sbn.runtime import processes, streaming
from keras_sbn.runtime.host import all_or_nothing, map_arrays, take_rows, to_host
from keras_sbn.runtime.interception import StopCall, intercept

_TRACED_ROWS = 16


class KMeansContexts(keras.callbacks.Callback):
    """Clusters what each `KMeansAssignment` in the model is fed, once, when training begins.

    Writes the assignment's `centroids` and `shares`, and sets the priors of the
    `SupervisedBatchNormalization` layers that take its ids to those shares, unless they were
    given priors. An assignment that is already fitted stays as it is, so training can resume.
    Assignments are found at any depth, and fitted in the order in which they are called.

    Clustering is scikit-learn's `KMeans`, with ten starts. It raises, and leaves the model as it
    was, if a row holds NaN or inf, if a cluster would be empty, or if a layer takes the ids with
    another `num_contexts`.

    Args:
        data: The model's inputs, in any form that `Model.predict` takes. Targets are ignored.
            It must end, and a generator is used up. In a job with several processes each may pass
            its own shard.
        seed: Makes the clusters repeatable. None draws from NumPy's global generator.
        sample_size: The most rows to hold in memory and give to k-means. By default 10,000, or
            2^24 values if that is fewer, and at least 32 per cluster. Longer data is sampled
            uniformly, and read once more to count the shares, unless it is a generator.
        batch_size: Rows per batch when `data` is arrays.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import KMeansAssignment, KMeansContexts, SupervisedBatchNormalization

        inputs = keras.Input((4,))
        context = KMeansAssignment(2)(inputs)
        model = keras.Model(inputs, SupervisedBatchNormalization(2)([inputs, context]))
        model.compile("adam", "mse")
        x = np.random.normal(size=(64, 4))
        model.fit(x, x, verbose=0, callbacks=[KMeansContexts(x, seed=0)])
        ```
    """

    def __init__(
        self,
        data: Any,
        *,
        seed: int | None = None,
        sample_size: int | None = None,
        batch_size: int = streaming.BATCH_SIZE,
    ) -> None:
        super().__init__()
        check_options(seed, sample_size)
        self.data = data
        self.seed = seed
        self.sample_size = sample_size
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self._example: Any = None
        # The assignments in the order of their calls, and the layers that take the ids of each.
        self._calls: list[KMeansAssignment] = []
        self._readers: dict[KMeansAssignment, list[SBN]] = {}

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        states = processes.gather(self._plan)
        if any(state != states[0] for state in states):
            raise ValueError(
                "Each KMeansAssignment must be fitted in all processes or in none. Load the same "
                f"weights in each. Received: fitted={states}, by process"
            )
        layers: Any = itertools.chain(self._readers, *self._readers.values())
        with all_or_nothing(x for layer in layers for x in layer.non_trainable_weights):
            # In calling order, since one assignment's ids may shape the next one's features.
            for assignment in self._readers:
                self._fit(assignment)

    def _plan(self) -> list[bool]:
        """Traces the model, and tells of each assignment whether it is fitted."""
        one_shot = streaming.is_one_shot(self.data)
        if self._example is None:
            first = next(self._batches())
            self._example = take_rows(first, np.zeros(_TRACED_ROWS, int))
            if one_shot:
                self.data = itertools.chain([(first,)], self.data)
        self._calls, self._readers = _trace(self.model, self._example)
        unfitted = [layer.name for layer in self._readers if not _is_fitted(layer)]
        if len(unfitted) > 1 and one_shot:
            raise ValueError(
                f"`data` is read once for each of {unfitted}, so it must be arrays or a data set "
                "that can be read again. Received: a generator or an iterator"
            )
        return list(map(_is_fitted, self._readers))

    def _batches(self) -> Iterator[Any]:
        data = streaming.without_targets(self.data, self.model)
        return streaming.batches(data, batch_size=self.batch_size)

    def _fit(self, assignment: KMeansAssignment) -> None:
        was_fitted = _is_fitted(assignment)
        if not was_fitted:
            centroids, shares = cluster(
                functools.partial(self._features, assignment),
                assignment.num_contexts,
                subject=f"what `data` feeds to '{assignment.name}'",
                one_shot=streaming.is_one_shot(self.data),
                seed=self.seed,
                sample_size=self.sample_size,
            )
            assignment.set_weights([centroids, shares])
        for layer in self._readers[assignment]:
            # New priors would rescale the outputs of a layer whose training is being resumed.
            resumed = was_fitted and layer.prior_scaling and to_host(layer.samples_seen).any()
            if layer.given_priors is None and not resumed:
                layer.priors.assign(to_host(assignment.shares))

    def _features(self, target: KMeansAssignment) -> Iterator[np.ndarray]:
        """What `target` is fed, flattened. The model runs no further than needed."""
        unfitted = [layer for layer in self._readers if not _is_fitted(layer)]
        fed: list[np.ndarray] = []

        def stand_in(layer: KMeansAssignment, inputs: Tensor) -> Tensor:
            if layer is target:
                rows = to_host(ops.cast(inputs, target.centroids.dtype))
                fed.append(rows.reshape(len(rows), -1))
                if len(fed) == self._calls.count(target):
                    raise StopCall
            return ops.zeros(inputs.shape[:1], "int32")

        for inputs in self._batches():
            with intercept(unfitted, stand_in):
                streaming.infer(self.model, inputs)
            yield from fed
            fed.clear()


def _trace(
    model: keras.Model, example: Any
) -> tuple[list[KMeansAssignment], dict[KMeansAssignment, list[SBN]]]:
    """The calls of assignments, in order, and the layers that take the ids of each.

    The rows of `example` are all the same and each assignment is made to emit its own uneven
    pattern of ids, so a context that shows the pattern came from there, by whatever route.
    """
    if not model.built:
        model(map_arrays(_to_symbolic, example))
    assignments = find_layers(model, KMeansAssignment)
    calls: list[KMeansAssignment] = []

    def pattern(layer: KMeansAssignment, rows: int) -> np.ndarray:
        random = np.random.default_rng(assignments.index(layer))
        ids = [0, layer.num_contexts - 1, *random.integers(layer.num_contexts, size=rows)]
        return np.resize(ids[:_TRACED_ROWS], rows)

    def stand_in(layer: KMeansAssignment, inputs: Tensor) -> Tensor:
        calls.append(layer)
        return ops.convert_to_tensor(pattern(layer, inputs.shape[0]), "int32")

    with intercept(assignments, stand_in), noting_contexts() as given:
        streaming.infer(model, example)
    if not calls:
        raise ValueError(
            f"`KMeansContexts` needs a model that calls a `KMeansAssignment`, but '{model.name}' "
            "calls none at inference. Add `context = KMeansAssignment(num_contexts)(features)`."
        )
    readers: dict[KMeansAssignment, list[SBN]] = {assignment: [] for assignment in calls}
    for assignment, layer in itertools.product(readers, given):
        # A single context has no pattern to show, and its prior is 1 anyway.
        if all(x.any() and np.array_equal(x, pattern(assignment, len(x))) for x in given[layer]):
            if layer.num_contexts != assignment.num_contexts:
                raise ValueError(
                    f"Layer '{layer.name}' takes its contexts from '{assignment.name}', so their "
                    f"`num_contexts` must be equal. Received: {layer.num_contexts} and "
                    f"{assignment.num_contexts}"
                )
            readers[assignment].append(layer)
    return calls, readers


def _is_fitted(assignment: KMeansAssignment) -> bool:
    return bool(to_host(assignment.shares).any())


def _to_symbolic(x: np.ndarray) -> keras.KerasTensor:
    dtype = {"f": keras.config.floatx(), "O": "string", "S": "string", "U": "string"}
    return keras.KerasTensor((None, *x.shape[1:]), dtype.get(x.dtype.kind, x.dtype.name))

"""Fits a model's `KMeansAssignment` layers before training."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_sbn.arguments import check_integer
from keras_sbn.contexts.id_input import context_layers
from keras_sbn.graph.finding import sublayers
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.ops import Tensor
from keras_sbn.runtime import clustering, processes, streaming
from keras_sbn.runtime.host import all_or_nothing
from keras_sbn.runtime.interception import StopCall, intercept, watch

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
        clustering.check_options(seed, sample_size)
        self.data = data
        self.seed = seed
        self.sample_size = sample_size
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self._example: Any = None
        self._peeked: list[Any] = []

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        plan: list[_Wiring] = []

        def make_plan() -> list[bool]:
            plan.extend(self._plan())
            return [wiring.fitted for wiring in plan]

        states = processes.gather(make_plan)
        if any(state != states[0] for state in states):
            raise ValueError(
                "Each KMeansAssignment must be fitted in all processes or in none. Load the same "
                f"weights in each. Received: fitted={states}, by process"
            )
        with all_or_nothing(weight for wiring in plan for weight in wiring.weights()):
            # In calling order, since one assignment's ids may shape the next one's features.
            for wiring in plan:
                self._fit(wiring)

    def _plan(self) -> list["_Wiring"]:
        if self._example is None:
            first = next(self._batches())
            self._example = keras.tree.map_structure(_repeat_first_row, first)
            self._peeked = [first] if streaming.is_one_shot(self.data) else []
        plan = _trace(self.model, self._example)
        unfitted = [wiring.assignment.name for wiring in plan if not wiring.fitted]
        if len(unfitted) > 1 and streaming.is_one_shot(self.data):
            raise ValueError(
                f"`data` is read once for each of {unfitted}, so it must be arrays or a data set "
                f"that can be read again. Received: a {type(self.data).__name__}"
            )
        return plan

    def _batches(self) -> Iterator[Any]:
        data = streaming.without_targets(self.data, self.model)
        if self._peeked:
            data = itertools.chain([(self._peeked.pop(),)], data)
        return streaming.batches(data, batch_size=self.batch_size)

    def _fit(self, wiring: "_Wiring") -> None:
        assignment = wiring.assignment
        if not wiring.fitted:
            centroids, shares = clustering.cluster(
                lambda: _features(self.model, wiring, self._batches()),
                assignment.num_contexts,
                subject=f"what `data` feeds to '{assignment.name}'",
                one_shot=streaming.is_one_shot(self.data),
                seed=self.seed,
                sample_size=self.sample_size,
            )
            assignment.centroids.assign(centroids)
            assignment.shares.assign(shares)
        for layer in wiring.users:
            # New priors would rescale the outputs of a layer whose training is being resumed.
            resumed = wiring.fitted and layer.prior_scaling and _any_positive(layer.samples_seen)
            if layer.get_config()["priors"] is None and not resumed:
                layer.priors.assign(ops.convert_to_numpy(assignment.shares))


@dataclasses.dataclass
class _Wiring:
    """An assignment's place in its model."""

    assignment: KMeansAssignment
    fitted: bool
    # The ids that it emits while the model is traced.
    marker: np.ndarray
    # The assignments called, in order, up to its own last call.
    calls: list[KMeansAssignment] = dataclasses.field(default_factory=list)
    users: list[SupervisedBatchNormalization] = dataclasses.field(default_factory=list)

    def weights(self) -> list[keras.Variable]:
        return [*self.assignment.weights, *(layer.priors for layer in self.users)]


def _trace(model: keras.Model, example: Any) -> list[_Wiring]:
    """Finds the assignments, in calling order, and the layers that take their ids.

    The rows of `example` are all the same and each assignment is made to emit its own uneven
    pattern of ids, so a context that shows the pattern came from there, by whatever route.
    """
    if not model.built:
        model(keras.tree.map_structure(_to_symbolic, example))
    layers = sublayers(model)
    assignments = [layer for layer in layers if isinstance(layer, KMeansAssignment)]
    norms = context_layers(model)
    plan: dict[int, _Wiring] = {}
    calls: list[KMeansAssignment] = []
    contexts: dict[int, list[np.ndarray]] = {id(layer): [] for layer in norms}

    def skip_norm(layer: keras.Layer, x: Tensor, context: Tensor | None, mask: Any) -> Tensor:
        contexts[id(layer)].append(_as_ids(context))
        return x

    def stand_in(layer: KMeansAssignment, inputs: Tensor) -> Tensor:
        if id(layer) not in plan:
            marker = np.random.default_rng(len(plan)).integers(
                layer.num_contexts, size=_TRACED_ROWS
            )
            marker[:2] = 0, layer.num_contexts - 1
            plan[id(layer)] = _Wiring(layer, _any_positive(layer.shares), marker)
        calls.append(layer)
        plan[id(layer)].calls = calls.copy()
        return ops.convert_to_tensor(np.resize(plan[id(layer)].marker, inputs.shape[0]), "int32")

    with intercept(assignments, stand_in), watch(skip_norm):
        streaming.infer(model, example)
    if not plan:
        raise ValueError(
            f"`KMeansContexts` needs a model that calls a `KMeansAssignment`, but '{model.name}' "
            "calls none at inference. Add `context = KMeansAssignment(num_contexts)(features)`."
        )
    for wiring, layer in itertools.product(plan.values(), norms):
        matches = [
            len(ids) > 1 and np.array_equal(ids, np.resize(wiring.marker, len(ids)))
            for ids in contexts[id(layer)]
        ]
        # A single context has no pattern to show, and its prior is 1 anyway.
        if matches and all(matches) and wiring.assignment.num_contexts > 1:
            _check_same_contexts(wiring.assignment, layer)
            wiring.users.append(layer)
    return list(plan.values())


def _features(model: keras.Model, wiring: _Wiring, batches: Iterable[Any]) -> Iterator[np.ndarray]:
    """What the assignment is fed, flattened. The model runs no further than needed."""
    target = wiring.assignment
    unfitted = {id(layer): layer for layer in wiring.calls if not _any_positive(layer.shares)}
    num_calls = sum(layer is target for layer in wiring.calls)

    def stand_in(fed: list[np.ndarray], layer: KMeansAssignment, inputs: Tensor) -> Tensor:
        if layer is target:
            rows = ops.convert_to_numpy(ops.cast(inputs, target.centroids.dtype))
            fed.append(rows.reshape(len(rows), -1))
            if len(fed) == num_calls:
                raise StopCall
        return ops.zeros(inputs.shape[:1], "int32")

    for inputs in batches:
        fed: list[np.ndarray] = []
        with intercept(list(unfitted.values()), functools.partial(stand_in, fed)):
            streaming.infer(model, inputs)
        yield from fed


def _check_same_contexts(assignment: KMeansAssignment, layer: SupervisedBatchNormalization) -> None:
    if layer.num_contexts != assignment.num_contexts:
        raise ValueError(
            f"Layer '{layer.name}' takes its contexts from '{assignment.name}', so their "
            f"`num_contexts` must be equal. Received: {layer.num_contexts} and "
            f"{assignment.num_contexts}"
        )


def _as_ids(context: Tensor | None) -> np.ndarray:
    if context is None:
        return np.empty(0)
    columns = ops.convert_to_numpy(ops.cast(context, "float32")).reshape(context.shape[0], -1)
    return columns[:, 0] if columns.shape[1] == 1 else columns.argmax(axis=1)


def _any_positive(weight: keras.Variable) -> bool:
    return bool((ops.convert_to_numpy(weight) > 0).any())


def _repeat_first_row(x: np.ndarray | None) -> np.ndarray | None:
    return None if x is None else np.repeat(x[:1], _TRACED_ROWS, axis=0)


def _to_symbolic(x: np.ndarray | None) -> keras.KerasTensor | None:
    if x is None:
        return None
    dtype = {"f": keras.config.floatx(), "O": "string", "S": "string", "U": "string"}
    return keras.KerasTensor((None, *x.shape[1:]), dtype.get(x.dtype.kind, x.dtype.name))

"""AdaMatch (Berthelot, Roelofs, Sohn, Carlini and Kurakin), after its official algorithm.

It departs in three places: the running means are exponential, the weight average warms up and
covers moving statistics, and the strong view is not learned. The whole step is `call` and
`compute_loss`, so each backend's own `train_step` runs it.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_sbn.adamatch import classifier as classifiers
from keras_sbn.adamatch import pseudo_labels
from keras_sbn.adamatch.domain_batches import DomainBatches, check_keys, require_one_scale
from keras_sbn.adamatch.views import (
    KerasCvView,
    default_view,
    make_view,
    sources_of_noise,
    wrap_keras_cv,
)
from keras_sbn.adamatch.weight_average import WeightAverage, add_state
from keras_sbn.adamatch.zipped import count_sources, unzip
from keras_sbn.arguments import check_counts, check_number, is_integer
from keras_sbn.contexts.id_input import context_layers
from keras_sbn.ops import Tensor, backend
from keras_sbn.runtime.streaming import is_data_set, is_one_shot

View = Callable[[Tensor], Tensor]


@keras.saving.register_keras_serializable(package="keras_sbn")
class AdaMatch(keras.Model):
    """Trains a classifier on labelled source domains and an unlabelled target domain.

        loss = the source's mean loss on its weak and strong view
               + ramp * the target's loss on its confident guesses

    Compile it with an optimizer, and fit it on `DomainBatches`, or on
    `tf.data.Dataset.zip(source, target)`. `predict` and `evaluate` take target rows and use the
    averaged weights, which `fit` also leaves in `classifier`.

    Args:
        classifier: A Functional or Sequential model to logits or a softmax. It may have a second
            input for context ids.
        total_steps: The length of the whole run. The ramp takes its first half.
        weak: The weak view: a layer, or a function of a float32 batch in `keras.ops`. By default
            `RandomShift()` for images, and a small shift in time for `(time, channels)` signals.
        strong: The strong view, likewise. By default `StrongAugmentation()` for images, and
            `SignalAugmentation()` for signals.
        threshold: A guess is kept if its probability is at least this times the source rows' mean
            top probability.
        target_weight: The weight of the target's loss at the top of the ramp.
        align: Whether to pull the guesses' class frequencies towards the source's.
        alignment_momentum: Momentum of the running mean predictions that `align` compares.
        interpolate: Whether to mix the labelled rows' logits with those of a pass without the
            unlabelled rows. None skips that pass where it would give the same logits. Pass
            True if a stateless layer of yours mixes rows.
        average_momentum: Momentum of the weight average. It starts at `step / (step + 9)`, so
            short runs need no other setting. 0 keeps the latest weights.
        source_context: The id that the classifier's context input gets for source rows. Several
            zipped sources count up from it.
        target_context: The id that it gets for target rows.
        seed: Seeds the interpolation and the default views.

    Example:
        ```python
        import keras
        import numpy as np

        from keras_sbn import AdaMatch, DomainBatches

        x_source, y_source = np.random.uniform(size=(8, 6, 6, 1)), np.arange(8) % 2
        x_target = np.random.uniform(size=(24, 6, 6, 1))
        classifier = keras.Sequential(
            [keras.Input((6, 6, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
        )

        batches = DomainBatches(x_source, y_source, x_target, batch_size=4)
        model = AdaMatch(classifier, total_steps=len(batches))
        model.compile("adam")
        model.fit(batches, verbose=0)
        assert model.predict(x_target, verbose=0).shape == (24, 2)
        ```

    Reference:
        - [Berthelot et al., 2021](https://arxiv.org/abs/2106.04732)
    """

    def __init__(
        self,
        classifier: keras.Model,
        total_steps: int,
        *,
        weak: View | None = None,
        strong: View | None = None,
        threshold: float = 0.9,
        target_weight: float = 1.0,
        align: bool = True,
        alignment_momentum: float = 0.98,
        interpolate: bool | None = None,
        average_momentum: float = 0.999,
        source_context: int = 0,
        target_context: int = 1,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Mixed precision is the classifier's own affair; losses and averages stay in float32.
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_classes = classifiers.check_classifier(classifier)
        check_counts(total_steps=total_steps)
        _check_contexts(classifier, source_context=source_context, target_context=target_context)
        for name, view in (("weak", weak), ("strong", strong)):
            if isinstance(view, type) or not (view is None or callable(view)):
                raise TypeError(f"`{name}` must be a layer or function. Received: {name}={view!r}")
        seeds = [None if seed is None else seed + offset for offset in (1, 2)]
        self.classifier = classifier
        self._is_softmax = classifiers.ends_in_softmax(classifier)
        self.total_steps = int(total_steps)
        rank = len(classifiers.shape_of_rows(classifier))
        weak = default_view("weak", rank, seeds[0]) if weak is None else weak
        strong = default_view("strong", rank, seeds[1]) if strong is None else strong
        self._weak, self._strong = wrap_keras_cv(weak), wrap_keras_cv(strong)
        self._sources_of_noise = [*sources_of_noise(weak), *sources_of_noise(strong)]
        self.threshold = check_number("threshold", threshold, 1)
        self.target_weight = check_number("target_weight", target_weight)
        self.align = bool(align)
        self.alignment_momentum = check_number("alignment_momentum", alignment_momentum, 1)
        self.interpolate = interpolate
        self.average_momentum = check_number("average_momentum", average_momentum, 1)
        self.source_context, self.target_context = int(source_context), int(target_context)
        self.seed = seed

        self.generator = keras.random.SeedGenerator(seed)
        self.kept = keras.metrics.Mean(name="kept")
        self.step = add_state(self, "step", (), 0, "int")
        even = 1 / self.num_classes
        self.source_mean = add_state(self, "source_mean", (self.num_classes,), even)
        self.target_mean = add_state(self, "target_mean", (self.num_classes,), even)
        self._average = WeightAverage(classifier.weights, name="average")
        self.built = True

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, **kwargs: Any) -> None:
        """As in Keras. `loss` applies to the labelled rows' logits, by default cross-entropy."""
        if loss is None:
            loss = pseudo_labels.cross_entropy
        if not all(map(_takes_logits, keras.tree.flatten(loss))):
            raise ValueError(
                "`loss` gets logits, also from a classifier that ends in a softmax: leave it out, "
                f"or pass a loss object with `from_logits=True`. Received: loss={loss!r}"
            )
        optimizer = keras.optimizers.get(optimizer)
        if (
            kwargs.get("auto_scale_loss", True)
            and classifiers.computes_in_float16(self.classifier)
            and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        ):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        super().compile(optimizer, loss, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`. It goes on from the latest weights, and ends with `apply_average`."""
        if isinstance(x, DomainBatches):
            x.check_labels(self.num_classes)
            self._check_sources(x.source_contexts)
            on_host = {n: v for n, v in self._views().items() if isinstance(v, KerasCvView)}
            x = x.with_views(on_host) if on_host else x
        elif is_data_set(x) and not is_one_shot(x):
            if count := count_sources(x):
                contexts = range(self.source_context, self.source_context + count)
                self._check_sources(contexts if count > 1 else ())
                x = unzip(x, contexts, self.num_classes)
            first, *_ = next(iter(x), [None])
            if isinstance(first, dict):
                require_one_scale({k: first[k] for k in ("labelled", "unlabelled") if k in first})
        self._resume()
        history = super().fit(x, *args, **kwargs)
        self.apply_average()
        return history

    def _check_sources(self, contexts: Collection[int]) -> None:
        """Raises unless the ids of several sources suit the classifier."""
        if not contexts or not classifiers.takes_context(self.classifier):
            return
        _check_contexts(self.classifier, source_contexts=max(contexts))
        if self.target_context in contexts:
            raise ValueError(
                f"The sources have the ids {list(contexts)}, so `target_context` must be another, "
                f"such as {max(contexts) + 1}. Received: target_context={self.target_context}"
            )

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._resume()
        return super().train_on_batch(*args, **kwargs)

    def _resume(self) -> None:
        if self._average.applied.numpy() and self.step.numpy():
            self._average.withdraw(self.classifier.weights)

    def apply_average(self) -> None:
        """Puts the averaged weights in `classifier`, as after loading a checkpoint of a run."""
        if not self._average.applied.numpy():
            self._average.apply(self.classifier.weights)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        inputs = keras.tree.map_structure(lambda x: x if x is None else backend.place(x), inputs)
        if isinstance(inputs, dict) and "labelled" in inputs:
            return self._logits_of_views(inputs, bool(training))
        if training:
            raise ValueError(
                "AdaMatch trains on batches that hold both domains: pass `fit` a "
                "`DomainBatches(x_source, y_source, x_target)`, a zipped tf.data set, or batches "
                '`({"labelled": ..., "unlabelled": ...}, labels)`.'
            )
        if not keras.tree.is_nested(inputs):
            inputs = classifiers.pack(self.classifier, inputs, _ids(inputs, self.target_context))
        averages = self._average.read(self.classifier.weights)
        outputs = classifiers.call_aside(self.classifier, inputs, False, averages)
        return classifiers.to_logits(outputs, self._is_softmax)

    def _logits_of_views(self, batch: dict[str, Tensor], training: bool) -> dict[str, Tensor]:
        """Logits for "labelled" and, if the batch has it, "unlabelled": weak rows, then strong."""
        check_keys(batch)
        images = self._both_views(batch, "labelled")
        context = _ids(batch["labelled"], self.source_context)
        if "context" in batch:
            context = ops.cast(ops.reshape(batch["context"], (-1,)), "int32")
        if "from_target" in batch:
            from_target = ops.cast(batch["from_target"], "bool")
            context = backend.where(from_target, self.target_context, context)
        context = ops.concatenate([context, context])
        if "unlabelled" not in batch:
            return {"labelled": self._logits(images, context, training)}

        alone = None
        if training and self._needs_second_pass(batch):
            inputs = classifiers.pack(self.classifier, images, context)
            outputs = classifiers.call_aside(self.classifier, inputs, True)
            alone = classifiers.to_logits(outputs, self._is_softmax)
        targets = self._both_views(batch, "unlabelled")
        joint = self._logits(
            ops.concatenate([images, targets]),
            ops.concatenate([context, _ids(targets, self.target_context)]),
            training,
        )
        count = ops.shape(images)[0]
        labelled = joint[:count]
        if alone is not None:
            share = keras.random.uniform(ops.shape(alone), dtype="float32", seed=self.generator)
            labelled = labelled + share * (alone - labelled)
        return {"labelled": labelled, "unlabelled": joint[count:]}

    def _views(self) -> dict[str, Any]:
        return {"weak": self._weak, "strong": self._strong}

    def _both_views(self, batch: dict[str, Tensor], key: str) -> Tensor:
        views = []
        for name, view in self._views().items():
            ready = batch.get(f"{key}_{name}")
            made = make_view(view, ops.cast(batch[key], "float32")) if ready is None else ready
            views.append(ops.cast(made, "float32"))
        return ops.concatenate(views)

    def _logits(self, images: Tensor, context: Tensor, training: bool) -> Tensor:
        inputs = classifiers.pack(self.classifier, images, context)
        return classifiers.to_logits(self.classifier(inputs, training=training), self._is_softmax)

    def _needs_second_pass(self, batch: dict[str, Tensor]) -> bool:
        if self.interpolate is not None:
            return bool(self.interpolate)
        mixed = "from_target" in batch or self.source_context == self.target_context
        return not classifiers.keeps_contexts_apart(self.classifier, contexts_differ=not mixed)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not isinstance(y_pred, dict):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        both = [
            None if rows is None else ops.concatenate([rows, rows]) for rows in (y, sample_weight)
        ]
        loss = super().compute_loss(x, both[0], y_pred["labelled"], both[1], training)
        step = ops.cast(self.step, "float32")
        if "unlabelled" in y_pred:
            weight = self.target_weight * pseudo_labels.ramp(step / self.total_steps)
            loss = loss + weight * self._target_loss(y_pred, training)
        if training:
            rate = pseudo_labels.averaging_rate(step, self.average_momentum)
            self._average.update(self.classifier.weights, rate)
            self.step.assign_add(1)
        return loss

    def _target_loss(self, logits: dict[str, Tensor], training: bool) -> Tensor:
        weak, strong = ops.split(logits["unlabelled"], 2)
        source = ops.softmax(ops.stop_gradient(ops.split(logits["labelled"], 2)[0]))
        guesses = ops.softmax(ops.stop_gradient(weak))
        means = []
        for variable, rows in ((self.source_mean, source), (self.target_mean, guesses)):
            old = ops.convert_to_tensor(variable)
            new = old + (1 - self.alignment_momentum) * (ops.mean(rows, axis=0) - old)
            # One overflow under loss scaling must not spoil the mean for good.
            means.append(backend.where(ops.all(ops.isfinite(new)), new, old))
            if training:
                variable.assign(means[-1])
        if self.align:
            guesses = pseudo_labels.align(guesses, *means)
        kept = pseudo_labels.confident(guesses, source, self.threshold)
        self.kept.update_state(kept)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
        return loss(ops.argmax(guesses, axis=1), strong, sample_weight=kept)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> dict[str, Tensor]:
        guessed = isinstance(y_pred, dict) and "unlabelled" in y_pred
        if isinstance(y_pred, dict):
            y_pred = ops.split(y_pred["labelled"], 2)[0]
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {name: value for name, value in logs.items() if guessed or name != self.kept.name}

    def get_config(self) -> dict[str, Any]:
        views = {n: v.layer if isinstance(v, KerasCvView) else v for n, v in self._views().items()}
        config = serialize_keras_object({"classifier": self.classifier, **views})
        return {"name": self.name, **config, **{name: getattr(self, name) for name in _OPTIONS}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "AdaMatch":
        parts = {name: deserialize_keras_object(config[name], custom_objects) for name in _PARTS}
        if not parts["classifier"].built:  # Loading puts off the build of a Sequential.
            parts["classifier"].build(config["classifier"]["build_config"]["input_shape"])
        return cls(**{**config, **parts})


_PARTS = ("classifier", "weak", "strong")
_OPTIONS = (
    *("total_steps", "threshold", "target_weight", "align", "alignment_momentum", "interpolate"),
    *("average_momentum", "source_context", "target_context", "seed"),
)


def _ids(rows: Tensor, context: int) -> Tensor:
    return ops.full((ops.shape(rows)[0],), context, dtype="int32")


def _takes_logits(loss: Any) -> bool:
    if isinstance(loss, keras.Loss):
        return bool(loss.get_config().get("from_logits", True))
    option = inspect.signature(loss).parameters.get("from_logits") if callable(loss) else None
    return callable(loss) and (option is None or option.default is not False)


def _check_contexts(classifier: keras.Model, **ids: Any) -> None:
    layers = context_layers(classifier)
    count = min((layer.num_contexts for layer in layers), default=2**31)
    for name, value in ids.items():
        if not is_integer(value, 0, count - 1):
            rule = f"below the classifier's num_contexts={count}" if layers else "not negative"
            raise ValueError(f"`{name}` must be an id, {rule}. Received: {name}={value!r}")

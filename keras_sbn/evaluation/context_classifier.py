"""`ContextModel` as a scikit-learn estimator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from keras_sbn.adaptation.model import ContextModel
from keras_sbn.arguments import check_counts
from keras_sbn.contexts.names import read_names
from keras_sbn.evaluation.scorer import PredictedClasses
from keras_sbn.evaluation.training import keeping_random_state
from keras_sbn.models import band_power_net
from keras_sbn.optimizers.copying import compile_like
from keras_sbn.runtime.host import to_host
from keras_sbn.statistics.labels import NO_CLASS, gives_logits, look_like_logits, probabilities


class ContextClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that trains by context, and adapts to a new one.

    Every method takes `context`: one name for all rows, or one per row. With scikit-learn's
    metadata routing turned on, it arrives through a `Pipeline`, `GridSearchCV` and
    `cross_validate`. Their `scoring` does not pass it on, so give yours here instead.

    Args:
        make_network: Given the shape of a row and the number of classes, it returns a new Keras
            model for `ContextModel`. If that is compiled, its optimizer and its loss are used, with
            integer labels. Otherwise it trains by AdamW on the cross-entropy.
        epochs: How many times to go through the rows.
        batch_size: Rows per batch.
        learning_rate: Where the cosine decay starts, for a network that is not compiled.
        adapt_unseen: Whether `predict`, `predict_proba` and `score` adapt to a name that the model
            lacks, on the rows given and for that call only. Otherwise such a name is an error.
        per_context_head: As in `ContextModel`.
        input_axis: As in `ContextModel`.
        scoring: The scorer that `score` applies, or its name. None is accuracy.
        random_state: Seeds the first weights and the batches.

    Attributes:
        model_: The `ContextModel`, whose classes are the positions in `classes_`.
        classes_: The sorted labels.
        reports_: What `adapt` last reported for each name.

    Example:
        ```python
        import numpy as np
        import keras_sbn

        x, y = np.random.normal(size=(96, 24, 8)), np.tile(["fist", "rest"], 48)
        classifier = keras_sbn.ContextClassifier(epochs=1)
        classifier.fit(x, y, context=np.repeat(["ann", "bo", "cy"], 32))
        classifier.adapt(3 * x[:10], context="carl", y=y[:10])
        print(classifier.predict(3 * x[10:14], context="carl"))
        ```
    """

    # `context` is routed here without a call of `set_fit_request` and its like.
    __metadata_request__fit: ClassVar = {"context": True}
    __metadata_request__predict: ClassVar = {"context": True}
    __metadata_request__predict_proba: ClassVar = {"context": True}
    __metadata_request__score: ClassVar = {"context": True}

    def __init__(
        self,
        make_network: Callable[[tuple[int, ...], int], keras.Model] = band_power_net,
        *,
        epochs: int = 30,
        batch_size: int = 128,
        learning_rate: float = 5e-3,
        adapt_unseen: bool = False,
        per_context_head: bool | None = None,
        input_axis: int | None = None,
        scoring: str | Callable[..., float] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.make_network = make_network
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.adapt_unseen = adapt_unseen
        self.per_context_head = per_context_head
        self.input_axis = input_axis
        self.scoring = scoring
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        context: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> "ContextClassifier":
        """Trains a new network, and forgets the contexts of an earlier one."""
        check_counts(epochs=self.epochs, batch_size=self.batch_size)
        x, y = validate_data(self, X, y, allow_nd=True, dtype=keras.config.floatx())
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` must hold at least two classes. Received: one class, {classes}")
        if sample_weight is not None:
            sample_weight = column_or_1d(sample_weight, dtype=keras.config.floatx())
            if not np.any(sample_weight):
                raise ValueError("`sample_weight` must hold a weight that is not zero.")
        names = [name for name in read_names(context, len(x))[0] if name is not None]
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with keeping_random_state():
            keras.utils.set_random_seed(seed)
            model, from_logits = self._make_model(x, len(classes), names)
            model.fit(
                x, labels, context=context, sample_weight=sample_weight, seed=seed,
                batch_size=self.batch_size, epochs=self.epochs, verbose=0,
            )  # fmt: skip
        self.model_, self.classes_, self._from_logits = model, classes, from_logits
        self.reports_: dict[str | int, Any] = {}
        return self

    def adapt(self, X: ArrayLike, context: Any, y: ArrayLike | None = None) -> "ContextClassifier":
        """Adds a context, or measures it afresh. In `y`, None marks a row without a label.

        So does NaN, and so does -1 unless it is one of the classes.
        """
        x = self._read(X)
        names, index = read_names(context, len(x))
        labels = None if y is None else self._encode(y)
        reports = self.model_.adapt(x, np.array(names, object)[index], labels)
        self.reports_ |= cast(dict, reports)  # One name per row gives a report for each.
        return self

    def predict_proba(self, X: ArrayLike, *, context: Any = None) -> np.ndarray:
        """The probability of each of `classes_`, for rows of these contexts. None is unknown."""
        x = self._read(X)
        with self._adapted(x, context):
            outputs = self.model_.predict(x, context=context, batch_size=self.batch_size, verbose=0)
        return probabilities(outputs, self._from_logits)

    def predict(self, X: ArrayLike, *, context: Any = None) -> np.ndarray:
        """The likeliest label of each row."""
        best = self.predict_proba(X, context=context).argmax(axis=1)
        return self.classes_[best]

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        context: Any = None,
    ) -> float:
        """The accuracy, or what `scoring` gives. `y` is not used for adapting."""
        x, log_scores = self._read(X), np.log(self.predict_proba(X, context=context))
        predicted = PredictedClasses(log_scores, self.classes_)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        with config_context(enable_metadata_routing=False):  # Or the scorer would refuse weights.
            return float(get_scorer(self.scoring or "accuracy")(predicted, x, y, **weights))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _make_model(
        self, x: np.ndarray, num_classes: int, names: list[str | int]
    ) -> tuple[ContextModel, bool]:
        """A compiled model, and whether it gives logits."""
        network = self.make_network(x.shape[1:], num_classes)
        outputs = to_host(network(x[: self.batch_size]))
        if outputs.ndim != 2 or max(outputs.shape[1], 2) != num_classes:
            raise ValueError(
                f"`make_network` must return a model with one output for each of the {num_classes} "
                f"classes. Received: outputs of shape {outputs.shape}"
            )
        model = ContextModel(
            network, names, per_context_head=self.per_context_head, input_axis=self.input_axis
        )
        losses = keras.losses
        entropy = losses.SparseCategoricalCrossentropy
        entropy = entropy if outputs.shape[1] > 1 else losses.BinaryCrossentropy
        from_logits = gives_logits(network, network.loss if network.compiled else entropy(True))
        from_logits = look_like_logits(outputs) if from_logits is None else from_logits
        if network.compiled:
            compile_like(network, model)
        else:
            steps = self.epochs * -(-len(x) // self.batch_size)
            rate = keras.optimizers.schedules.CosineDecay(self.learning_rate, steps)
            model.compile(keras.optimizers.AdamW(rate, weight_decay=1e-2), entropy(from_logits))
        return model, from_logits

    def _read(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, allow_nd=True, dtype=keras.config.floatx())

    def _encode(self, y: ArrayLike) -> np.ndarray:
        places = {None: NO_CLASS, -1: NO_CLASS} | {
            c: k for k, c in enumerate(self.classes_.tolist())
        }
        given = column_or_1d(np.asarray(y, object)).tolist()
        labels = [None if isinstance(v, float) and np.isnan(v) else v for v in given]
        if strangers := [label for label in labels if label not in places]:
            raise ValueError(
                f"`y` must hold labels that `fit` saw, {self.classes_.tolist()!r:.80}, or None for "
                f"a row without one. Received: {strangers[0]!r:.80}"
            )
        return np.array([places[label] for label in labels])

    @contextlib.contextmanager
    def _adapted(self, x: np.ndarray, context: Any) -> Iterator[None]:
        """With `adapt_unseen`, the model has all the names in `context` within the block."""
        if not self.adapt_unseen:
            yield
            return
        if context is None:
            raise ValueError(
                "With `adapt_unseen=True`, the rows need a `context`. In `cross_validate` or "
                "`GridSearchCV`, turn on `enable_metadata_routing`, pass `context`, and give "
                "`scoring` to the ContextClassifier, since their scorers do not pass it on."
            )
        names, index = read_names(context, len(x))
        known = {None, *self.model_.contexts}
        unseen = np.array([name not in known for name in names])[index]
        if unseen.any():
            self.model_.adapt(x[unseen], np.array(names, object)[index[unseen]])
        try:
            yield
        finally:
            self.model_.remove([name for name in names if name not in known])

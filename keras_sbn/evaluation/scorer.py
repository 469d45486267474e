"""Turns held-out predictions into a score for each context. Higher is always better."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from keras_sbn.evaluation.outcomes import ACCURACY, known_mean
from keras_sbn.evaluation.study_data import StudyData

_JACKKNIFE_PARTS = 10


class Trial(NamedTuple):
    """What one seed held out, and each method's log-scores or values for those rows."""

    rows: np.ndarray
    predictions: dict[str, np.ndarray]


class Scorer:
    """Accuracy in percent. A prediction that is NaN counts as wrong."""

    name = ACCURACY

    def __init__(self, data: StudyData) -> None:
        self.data = data
        # Why a context has no score, if any has none.
        self.failure = ""

    def by_context(self, rows: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Each context's score, or NaN where there is none."""
        ids, scores = self.data.contexts[rows], np.full(len(self.data.names), np.nan)
        for k in np.unique(ids):
            scores[k] = self._score(rows[ids == k], predictions[ids == k])
        return scores

    def row_variances(self, trials: Sequence[Trial], method: str, base: str) -> np.ndarray:
        """For each context, the variance of a difference in score that sampling the rows causes."""
        rows = np.concatenate([trial.rows for trial in trials])
        differences = np.concatenate(
            [self._hits(r, found[method]) - self._hits(r, found[base]) for r, found in trials]
        )
        rows, places, times = np.unique(rows, return_inverse=True, return_counts=True)
        by_row = np.bincount(places, differences) / times
        ids, count = self.data.contexts[rows], len(self.data.names)
        sizes = np.bincount(ids, minlength=count).clip(min=1)
        return np.bincount(ids, by_row**2, count) / sizes**2

    def _score(self, rows: np.ndarray, predictions: np.ndarray) -> float:
        return float(self._hits(rows, predictions).mean())

    def _hits(self, rows: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        right = predictions.argmax(axis=1) == self.data.labels[rows]
        return 100.0 * (right & ~np.isnan(predictions).any(axis=1))


class SklearnScorer(Scorer):
    """A scikit-learn scorer, in its own units."""

    def __init__(self, data: StudyData, scoring: str | Callable[..., float]) -> None:
        super().__init__(data)
        is_metric = getattr(scoring, "__module__", "").startswith("sklearn.metrics") and hasattr(
            scoring, "__name__"
        )
        if is_metric or not (isinstance(scoring, str) or callable(scoring)):
            raise TypeError(
                "`scoring` must be one scikit-learn scorer or its name. `make_scorer` turns a "
                f"metric into a scorer. Received: scoring={scoring!r}"
            )
        self.name = scoring if isinstance(scoring, str) else "score"
        self._scorer = metrics.get_scorer(scoring)
        if scoring == "neg_log_loss":  # As it comes, it refuses a context that lacks a class.
            self._scorer = metrics.make_scorer(
                metrics.log_loss,
                greater_is_better=False,
                response_method="predict_proba",
                labels=range(data.num_classes),
            )
        self._replicates: dict[str, np.ndarray] = {}

    def check(self, rows: np.ndarray) -> None:
        """Scores made-up predictions, so that a scorer that does not fit fails before training."""
        data = self.data
        shape = (data.num_classes,) if data.is_classification else data.targets.shape[1:]
        made_up = np.random.default_rng(0).normal(size=(len(rows), *shape))
        if np.isnan(self.by_context(rows, made_up)).all():
            kind = f"{data.num_classes} classes" if data.is_classification else "a regression"
            raise ValueError(
                f"`scoring` gives no context a score. By the values of `y` and the shape of the "
                f"model's output, this is {kind}. The scorer said: {self.failure}"
            )
        self.failure = ""

    def row_variances(self, trials: Sequence[Trial], method: str, base: str) -> np.ndarray:
        """A score need not be a mean over rows, so this is the delete-a-group jackknife."""
        differences = self._without_parts(trials, method) - self._without_parts(trials, base)
        spread = known_mean((differences - known_mean(differences, axis=0)) ** 2, axis=0)
        return np.nan_to_num((_JACKKNIFE_PARTS - 1) * spread)

    def _without_parts(self, trials: Sequence[Trial], method: str) -> np.ndarray:
        if method not in self._replicates:
            failure = self.failure
            parts = np.random.default_rng(0).permutation(len(self.data.y)) % _JACKKNIFE_PARTS
            scores = [
                [
                    self.by_context(rows[parts[rows] != part], found[method][parts[rows] != part])
                    for part in range(_JACKKNIFE_PARTS)
                ]
                for rows, found in trials
            ]
            self._replicates[method], self.failure = known_mean(np.array(scores), axis=0), failure
        return self._replicates[method]

    def _score(self, rows: np.ndarray, predictions: np.ndarray) -> float:
        if not np.isfinite(predictions).all():
            return np.nan
        stand_in = (_Classifier if self.data.is_classification else _Regressor)(predictions)
        # A small context often lacks a class, about which scikit-learn warns on every call.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                score = self._scorer(stand_in, self.data.inputs(rows), self.data.targets[rows])
            except (ValueError, AttributeError) as error:
                self.failure = str(error)
                return np.nan
        if not np.isfinite(score):
            self.failure = str(caught[0].message if caught else score)
            return np.nan
        return float(score)


class _Predicted(BaseEstimator):
    """Stands in for an estimator, with the predictions already made."""

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def predict(self, x: Any) -> np.ndarray:
        if len(keras.tree.flatten(x)[0]) != len(self.predictions):
            raise ValueError("A scorer must predict all of the rows that it is given.")
        return self.predictions


class _Regressor(RegressorMixin, _Predicted):
    pass


class _Classifier(ClassifierMixin, _Predicted):
    @property
    def classes_(self) -> np.ndarray:
        return np.arange(self.predictions.shape[1])

    def predict(self, x: Any) -> np.ndarray:
        return super().predict(x).argmax(axis=1)

    def predict_proba(self, x: Any) -> np.ndarray:
        scores = super().predict(x)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


def make_scorer(data: StudyData, scoring: Any, rows: np.ndarray) -> Scorer:
    """The scorer for `compare`'s argument. `rows` are those that it will score."""
    if scoring is None:
        return Scorer(data)
    scorer = SklearnScorer(data, scoring)
    scorer.check(rows)
    return scorer

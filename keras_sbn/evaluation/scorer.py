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
from keras_sbn.statistics.labels import probabilities

_JACKKNIFE_PARTS = 10


class Trial(NamedTuple):
    """What one seed held out, and each method's log-scores or values for those rows."""

    rows: np.ndarray
    predictions: dict[str, np.ndarray]
    # The rate that fine-tuning chose on each split.
    rates: tuple[float, ...] = ()


class Scorer:
    """Accuracy in percent. A prediction that is NaN counts as wrong."""

    name = ACCURACY

    def __init__(self, data: StudyData) -> None:
        self.data = data

    def by_context(
        self, rows: np.ndarray, predictions: np.ndarray, complaints: list[str] | None = None
    ) -> np.ndarray:
        """Each context's score, or NaN where there is none. The reason is added to `complaints`."""
        ids, scores = self.data.contexts[rows], np.full(len(self.data.names), np.nan)
        for k in np.unique(ids):
            scores[k], complaint = self._score(rows[ids == k], predictions[ids == k])
            if complaint and complaints is not None:
                complaints.append(complaint)
        return scores

    def row_variances(self, trials: Sequence[Trial], method: str, base: str) -> np.ndarray:
        """For each context, the variance of a difference in score that sampling the rows causes."""
        rows = np.concatenate([trial.rows for trial in trials])
        differences = np.concatenate(
            [self._hits(r, found[method]) - self._hits(r, found[base]) for r, found, _ in trials]
        )
        rows, places, times = np.unique(rows, return_inverse=True, return_counts=True)
        by_row = np.bincount(places, differences) / times
        ids, count = self.data.contexts[rows], len(self.data.names)
        sizes = np.bincount(ids, minlength=count).clip(min=1)
        return np.bincount(ids, by_row**2, count) / sizes**2

    def _score(self, rows: np.ndarray, predictions: np.ndarray) -> tuple[float, str]:
        return float(self._hits(rows, predictions).mean()), ""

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
        elif scoring in ("r2", "explained_variance"):  # They would give a constant target 0.
            metric = getattr(metrics, f"{scoring}_score")
            self._scorer = metrics.make_scorer(metric, force_finite=False)
        self._replicates: dict[str, np.ndarray] = {}

    def check(self, rows: np.ndarray) -> None:
        """Scores made-up predictions, so that a scorer that does not fit fails before training."""
        data, random = self.data, np.random.default_rng(0)
        if data.is_classification:
            made_up = random.normal(size=(len(rows), data.num_classes))
        else:  # Inside the targets' range, since some scorers take only positive values.
            made_up = (random.permutation(data.targets[rows]) + data.targets.mean(axis=0)) / 2
        complaints: list[str] = []
        if np.isnan(self.by_context(rows, made_up, complaints)).all():
            kind = f"{data.num_classes} classes" if data.is_classification else "a regression"
            raise ValueError(
                f"`scoring` gives no context a score. By the values of `y` and the shape of the "
                f"model's output, this is {kind}. The scorer said: {complaints[0]}"
            )

    def row_variances(self, trials: Sequence[Trial], method: str, base: str) -> np.ndarray:
        """A score need not be a mean over rows, so this is the delete-a-group jackknife."""
        differences = self._without_parts(trials, method) - self._without_parts(trials, base)
        spread = known_mean((differences - known_mean(differences, axis=0)) ** 2, axis=0)
        return np.nan_to_num((_JACKKNIFE_PARTS - 1) * spread)

    def _without_parts(self, trials: Sequence[Trial], method: str) -> np.ndarray:
        if method not in self._replicates:
            parts = np.random.default_rng(0).permutation(len(self.data.y)) % _JACKKNIFE_PARTS
            scores = [
                [
                    self.by_context(rows[parts[rows] != part], found[method][parts[rows] != part])
                    for part in range(_JACKKNIFE_PARTS)
                ]
                for rows, found, _ in trials
            ]
            self._replicates[method] = known_mean(np.array(scores), axis=0)
        return self._replicates[method]

    def _score(self, rows: np.ndarray, predictions: np.ndarray) -> tuple[float, str]:
        if not np.isfinite(predictions).all():
            return np.nan, ""
        score, complaint = self._ask(rows, predictions)
        if score == 0 and self.data.is_classification:
            # scikit-learn warns and gives 0 where a score is undefined, as is F1 without a
            # positive row. The context is to blame if the right answers fare no better.
            right = np.arange(self.data.num_classes) == self.data.labels[rows, None]
            best, complaint = self._ask(rows, 100.0 * right)
            score = np.nan if best == 0 and complaint else score
        return (score, "") if np.isfinite(score) else (np.nan, complaint or str(score))

    def _ask(self, rows: np.ndarray, predictions: np.ndarray) -> tuple[float, str]:
        """The scorer's answer, and its first warning or its error."""
        stand_in: _Predicted = _PredictedValues(predictions)
        if self.data.is_classification:
            stand_in = PredictedClasses(predictions, np.arange(self.data.num_classes))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                score = self._scorer(stand_in, self.data.inputs(rows), self.data.targets[rows])
            except (ValueError, AttributeError) as error:
                return np.nan, str(error)
        return float(score), str(caught[0].message) if caught else ""


class _Predicted(BaseEstimator):
    """Stands in for an estimator, with the predictions already made."""

    def __init__(self, predictions: np.ndarray) -> None:
        self.predictions = predictions

    def predict(self, x: Any) -> np.ndarray:
        if len(keras.tree.flatten(x)[0]) != len(self.predictions):
            raise ValueError("A scorer must predict all of the rows that it is given.")
        return self.predictions


class _PredictedValues(RegressorMixin, _Predicted):
    pass


class PredictedClasses(ClassifierMixin, _Predicted):
    """Stands in for a classifier. `predictions` are the log-scores of `classes`."""

    def __init__(self, predictions: np.ndarray, classes: np.ndarray) -> None:
        super().__init__(predictions)
        self.classes = self.classes_ = classes

    def predict(self, x: Any) -> np.ndarray:
        return self.classes_[super().predict(x).argmax(axis=1)]

    def predict_proba(self, x: Any) -> np.ndarray:
        return probabilities(super().predict(x), from_logits=True)


def make_scorer(data: StudyData, scoring: Any, rows: np.ndarray) -> Scorer:
    """The scorer for `compare`'s argument. `rows` are those that it will score."""
    if scoring is None:
        return Scorer(data)
    scorer = SklearnScorer(data, scoring)
    scorer.check(rows)
    return scorer

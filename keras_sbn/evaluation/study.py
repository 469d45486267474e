"""A comparison from its arguments to its report, one seed at a time."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_sbn.arguments import check_count, check_integer
from keras_sbn.evaluation import advice, candidates, cautions, methods, recipes
from keras_sbn.evaluation.outcomes import Outcomes
from keras_sbn.evaluation.report import ComparisonReport, summarize
from keras_sbn.evaluation.scorer import Trial, make_scorer
from keras_sbn.evaluation.splitter import make_plan
from keras_sbn.evaluation.study_data import check_finite, read_data
from keras_sbn.evaluation.training import Run, Setup, read_fit_args, refusal
from keras_sbn.evaluation.zscore import plan_zscore
from keras_sbn.statistics.labels import gives_logits, loss_kind, probabilities


class Study:
    """Takes the arguments of `compare`, and checks all of them before anything is trained."""

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any,
        contexts: Any,
        *,
        context_names: Sequence[str] | None = None,
        seeds: int = 3,
        folds: int = 5,
        reinitialize: bool = True,
        cv: Any = None,
        scoring: Any = None,
        labels_per_class: int | None = None,
        input_axis: int | None = None,
        **fit_args: Any,
    ) -> None:
        width = candidates.check_model(model)
        data = read_data(
            x, y, contexts, context_names, width,
            may_regress=scoring is not None,
            soft_labels=scoring is None or loss_kind(model.loss) != "numbers",
        )  # fmt: skip
        seeds = check_integer("seeds", seeds, 2 if cv is None else 1)
        if labels_per_class is not None:
            check_count("labels_per_class", labels_per_class)
            if not data.is_classification:
                raise ValueError("`labels_per_class` needs classes, but `y` is a regression's.")
        self.plan = make_plan(data, seeds, check_integer("folds", folds, 2), cv, labels_per_class)
        new = self.plan.new_contexts
        if new:
            check_finite(data)
        elif labels_per_class is not None or input_axis is not None:
            raise ValueError(
                "`labels_per_class` and `input_axis` are for new contexts, so `cv` must hold out "
                "whole ones, as `GroupKFold(3)` does."
            )
        conversion = candidates.conversion(model, new, input_axis)
        validated = fit_args.get("validation_split") or 0
        self.setup = Setup(
            model=model,
            data=data,
            reinitialize=reinitialize,
            fit_args=read_fit_args(data, fit_args),
            zscore=plan_zscore(model, data.x, input_axis),
            conversion=conversion,
            logits=gives_logits(model, model.loss) if data.is_classification else None,
            scorer=make_scorer(data, scoring, self._test_rows(0)),
            labels_per_class=labels_per_class,
            refusal=refusal(model, data, self.plan, conversion, validated),
        )
        every = methods.NEW_CONTEXTS if new else methods.KNOWN_CONTEXTS
        table = [m for m in every if labels_per_class or not m.needs_labels]
        self.methods = {m.name: m for m in table if not m.obstacle(self.setup)}
        self.notes = [
            f"There is no row {m.name}, because {m.obstacle(self.setup)}."
            for m in table
            if m.name not in self.methods
        ]
        if self.setup.refusal:
            self.notes.append(self.setup.refusal)
        self.early_warnings = [
            *cautions.about_data(data, new),
            *(
                cautions.about_splits(data, self.plan, bool(labels_per_class))
                if cv is not None
                else []
            ),
            *cautions.about_model(model, reinitialize),
        ]
        self._trained = 0

    def run(self, seed: int) -> Trial:
        """Trains every method on each of this seed's splits, and predicts the held-out rows."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in self.methods}
        rates: list[float] = []
        for number, split in enumerate(self.plan.splits[seed]):
            run = Run(self.setup, split, seed, rates)
            for train, sharing in self._trainings().items():
                start = time.monotonic()
                model = train(run)
                diverged = candidates.diverged(model)
                for method in sharing:
                    parts[method.name].append(run.nan() if diverged else method.predict(run, model))
                self._show_progress(sharing[0].name, seed, number, time.monotonic() - start)
        predictions = {name: np.concatenate(values) for name, values in parts.items()}
        return Trial(self._test_rows(seed), predictions, tuple(rates))

    def outcomes(self, trials: Sequence[Trial]) -> Outcomes:
        """Scores what `run` returned for each seed."""
        scorer, new = self.setup.scorer, self.plan.new_contexts
        said: list[str] = []
        scores = {
            name: np.array([scorer.by_context(t.rows, t.predictions[name], said) for t in trials])
            for name in self.methods
        }
        row_variances = None if new else functools.partial(scorer.row_variances, trials)
        return Outcomes(
            scores, self.setup.data.names, scorer.name, row_variances, "".join(said[:1])
        )

    def report(self, trials: Sequence[Trial]) -> ComparisonReport:
        """The table and the advice. Its warnings begin with `early_warnings`."""
        setup, scorer, outcomes = self.setup, self.setup.scorer, self.outcomes(trials)
        doubts = self.early_warnings + cautions.about_scores(outcomes, trials)
        choice = advice.choose(outcomes)
        if self.plan.new_contexts:
            doubts += cautions.about_guessing(outcomes, choice, scorer, self.plan.splits[0])
        method = self.methods[choice]
        return ComparisonReport(
            rows=summarize(outcomes),
            choice=choice,
            recommendation=advice.explain(outcomes, choice, method.advice),
            warnings=doubts,
            notes=self.notes,
            code=recipes.fill(method.recipe, setup, [r for trial in trials for r in trial.rates]),
            score_name=scorer.name,
            predictions={m: np.stack([self._by_row(t, m) for t in trials]) for m in self.methods},
        )

    def _by_row(self, trial: Trial, method: str) -> np.ndarray:
        """Probabilities or values in the order of `y`: NaN for a row that was not scored."""
        data, values = self.setup.data, trial.predictions[method]
        values = probabilities(values, from_logits=True) if data.is_classification else values
        sums = np.zeros((len(data.y), *values.shape[1:]))
        np.add.at(sums, trial.rows, values)
        times = np.bincount(trial.rows, minlength=len(data.y))
        return (sums.T / np.where(times, times, np.nan)).T

    def _test_rows(self, seed: int) -> np.ndarray:
        return np.concatenate([split.test for split in self.plan.splits[seed]])

    def _trainings(self) -> dict[Callable[[Run], keras.Model], list[methods.Method]]:
        found: dict[Callable[[Run], keras.Model], list[methods.Method]] = {}
        for method in self.methods.values():
            found.setdefault(method.train, []).append(method)
        return found

    def _show_progress(self, method: str, seed: int, split: int, seconds: float) -> None:
        self._trained += 1
        if self.setup.fit_args.get("verbose") != 0:
            total = len(self._trainings()) * sum(map(len, self.plan.splits))
            where = f", split {split}" if len(self.plan.splits[seed]) > 1 else ""
            line = f"compare {self._trained}/{total}: {method}, seed {seed}{where}, {seconds:.0f} s"
            print(line, file=sys.stderr)

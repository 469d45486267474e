"""A comparison from its arguments to its report, one seed at a time."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_sbn.arguments import check_integer
from keras_sbn.evaluation import advice, candidates, cautions, methods, recipes
from keras_sbn.evaluation.outcomes import Outcomes
from keras_sbn.evaluation.report import ComparisonReport, summarize
from keras_sbn.evaluation.scorer import Trial, make_scorer
from keras_sbn.evaluation.splitter import make_plan
from keras_sbn.evaluation.study_data import check_finite, read_data
from keras_sbn.evaluation.training import Run, Setup, read_fit_args
from keras_sbn.statistics.labels import gives_logits, loss_kind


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
        **fit_args: Any,
    ) -> None:
        width = candidates.check_model(model)
        data = read_data(
            x, y, contexts, context_names, width,
            may_regress=scoring is not None,
            soft_labels=scoring is None or loss_kind(model.loss) != "numbers",
        )  # fmt: skip
        seeds = check_integer("seeds", seeds, 2 if cv is None else 1)
        self.plan = make_plan(data, seeds, check_integer("folds", folds, 2), cv)
        if self.plan.new_contexts:
            check_finite(data)
        self.setup = Setup(
            model,
            data,
            reinitialize,
            read_fit_args(data, fit_args),
            candidates.norm_to_replace(model, frozen_will_do=self.plan.new_contexts),
            gives_logits(model, model.loss) if data.is_classification else None,
        )
        self.scorer = make_scorer(data, scoring, self._test_rows(0))
        table = methods.NEW_CONTEXTS if self.plan.new_contexts else methods.KNOWN_CONTEXTS
        self.methods = {m.name: m for m in table if not m.obstacle(self.setup)}
        self.notes = [
            f"There is no row {m.name}, because {m.obstacle(self.setup)}."
            for m in table
            if m.name not in self.methods
        ]
        self.early_warnings = [
            *cautions.about_data(data, self.plan.new_contexts),
            *(cautions.about_splits(data, self.plan) if cv is not None else []),
            *cautions.about_model(model, reinitialize),
        ]
        self._trained = 0

    def run(self, seed: int) -> Trial:
        """Trains every method on each of this seed's splits, and predicts the held-out rows."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in self.methods}
        for number, split in enumerate(self.plan.splits[seed]):
            run = Run(self.setup, split, seed)
            for train, sharing in self._trainings().items():
                start = time.monotonic()
                model = train(run)
                for method in sharing:
                    parts[method.name].append(method.predict(run, model))
                self._show_progress(sharing[0].name, seed, number, time.monotonic() - start)
        predictions = {name: np.concatenate(values) for name, values in parts.items()}
        return Trial(self._test_rows(seed), predictions)

    def outcomes(self, trials: Sequence[Trial]) -> Outcomes:
        """Scores what `run` returned for each seed."""
        scorer, new = self.scorer, self.plan.new_contexts
        scores = {
            name: np.array([scorer.by_context(t.rows, t.predictions[name]) for t in trials])
            for name in self.methods
        }
        row_variances = None if new else functools.partial(scorer.row_variances, trials)
        return Outcomes(scores, self.setup.data.names, scorer.name, row_variances)

    def report(self, trials: Sequence[Trial]) -> ComparisonReport:
        """The table and the advice. Its warnings begin with `early_warnings`."""
        setup, scorer, outcomes = self.setup, self.scorer, self.outcomes(trials)
        doubts = self.early_warnings + cautions.about_scores(outcomes, trials, scorer.failure)
        choice = advice.choose(outcomes)
        if self.plan.new_contexts:
            doubts += cautions.about_guessing(outcomes, choice, scorer, self.plan.splits[0])
        method = self.methods[choice]
        text, code = (
            advice.explain(outcomes, choice, method.advice),
            recipes.fill(method.recipe, setup),
        )
        rows = summarize(outcomes)
        return ComparisonReport(rows, choice, text, doubts, self.notes, code, scorer.name)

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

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
from keras_sbn.evaluation.report import Report, summarize
from keras_sbn.evaluation.scorer import Trial, make_scorer
from keras_sbn.evaluation.splitter import make_plan
from keras_sbn.evaluation.task import check_finite, read_task
from keras_sbn.evaluation.training import Run, Setup, read_fit_args
from keras_sbn.runtime.host import to_host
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
        task = read_task(
            x, y, contexts, context_names, width,
            may_regress=scoring is not None,
            soft_labels=scoring is None or loss_kind(model.loss) != "numbers",
        )  # fmt: skip
        seeds = check_integer("seeds", seeds, 2 if cv is None else 1)
        self.plan = make_plan(task, seeds, check_integer("folds", folds, 2), cv)
        if self.plan.new_contexts:
            check_finite(task)
        self.setup = Setup(
            model,
            task,
            reinitialize,
            read_fit_args(task, fit_args),
            candidates.norm_to_replace(model, frozen_will_do=self.plan.new_contexts),
            gives_logits(model, model.loss) if task.is_classification else None,
        )
        self.scorer = make_scorer(task, scoring, self._test_rows(0))
        table = methods.NEW_CONTEXTS if self.plan.new_contexts else methods.KNOWN_CONTEXTS
        self.methods = {m.name: m for m in table if not m.obstacle(self.setup)}
        self.notes = [
            f"There is no row {m.name}, because {m.obstacle(self.setup)}."
            for m in table
            if m.name not in self.methods
        ]
        self.early_warnings = [
            *cautions.about_data(task, self.plan.new_contexts),
            *(cautions.about_splits(task, self.plan) if cv is not None else []),
            *cautions.about_model(model, reinitialize),
        ]
        self._trained = 0

    def run(self, seed: int) -> Trial:
        """Trains every method on each of this seed's splits, and predicts the held-out rows."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in self.methods}
        steps = []
        for number, split in enumerate(self.plan.splits[seed]):
            run = Run(self.setup, split, seed)
            for train, sharing in self._trainings().items():
                start = time.monotonic()
                model = train(run)
                steps.append(int(to_host(model.optimizer.iterations)))
                for method in sharing:
                    parts[method.name].append(method.predict(run, model))
                self._show_progress(sharing[0].name, seed, number, time.monotonic() - start)
        predictions = {name: np.concatenate(values) for name, values in parts.items()}
        return Trial(self._test_rows(seed), predictions, min(steps))

    def outcomes(self, trials: Sequence[Trial]) -> Outcomes:
        """Scores what `run` returned for each seed."""
        scorer, new = self.scorer, self.plan.new_contexts
        scores = {
            name: np.array([scorer.by_context(t.rows, t.predictions[name]) for t in trials])
            for name in self.methods
        }
        row_variances = None if new else functools.partial(scorer.row_variances, trials)
        return Outcomes(scores, self.setup.task.names, scorer.name, row_variances)

    def report(self, trials: Sequence[Trial]) -> Report:
        """The table and the advice. Its warnings begin with `early_warnings`."""
        setup, scorer, new = self.setup, self.scorer, self.plan.new_contexts
        outcomes = self.outcomes(trials)
        doubts = [
            *self.early_warnings,
            *cautions.about_training(setup, min(trial.steps for trial in trials), new),
            *cautions.about_scores(outcomes, trials, scorer.failure),
        ]
        if new:
            choice = advice.choose_for_new_contexts(outcomes)
            doubts += cautions.about_guessing(outcomes, choice, scorer, self.plan.splits[0])
            method = self.methods[choice]
            text = advice.explain_for_new_contexts(outcomes, choice, method.advice)
            code = f"{recipes.preamble(setup)}\n{method.code(setup)}"
        else:
            replace, code = recipes.replace_argument(setup), ""
            choice, text = advice.advise_for_known_contexts(
                outcomes, setup.task.is_classification, replace
            )
        return Report(summarize(outcomes), choice, text, doubts, self.notes, code, scorer.name)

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

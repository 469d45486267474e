"""What `compare` returns."""

import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_sbn.evaluation.outcomes import ACCURACY, Outcomes, decimals, deviation, known_mean
from keras_sbn.evaluation.report_plots import draw_bars
from keras_sbn.evaluation.titles import shorten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100
_SUMMARY = ("mean", "worst", "spread", "gain", "noise", "harmed")
_CONTEXTS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class ComparisonReport:
    """Held-out scores by method and context. Printing it gives the table and the advice.

    Attributes:
        rows: One dict of plain values per method: `method`; `contexts`, from each name to its
            score; their `mean` and `worst`; `spread`, the mean's standard deviation over the
            seeds; `gain`, the mean less BN's; `noise`, two standard errors of the gain;
            `worst_context`, the name of the one with the lowest score; and `harmed`, the share of
            the contexts that score lower than with BN.
        choice: The `method` that is recommended.
        recommendation: The choice and its reason, in words.
        warnings: Reasons for doubt, one sentence or a few each.
        notes: Why a method is absent from `rows`.
        code: The lines of Python that put the choice to use, if it needs any.
        score_name: What the scores measure. Higher is better.
        predictions: Each method's held-out predictions, `(seeds, rows, ...)` in the order of `y`:
            the classes' probabilities, or a regression's values. A row that was not scored has
            NaN, and one that several splits scored has their mean.
    """

    rows: list[dict[str, Any]]
    choice: str
    recommendation: str
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    code: str = ""
    score_name: str = ACCURACY
    predictions: dict[str, np.ndarray] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        forms = {"gain": f"+.{self._decimals}f", "harmed": ".0%"}
        summary = [self._column(k, [row[k] for row in self.rows], forms.get(k)) for k in _SUMMARY]
        worst = _aligned(["worst context", *(shorten(row["worst_context"]) for row in self.rows)])
        tables = [*self._wrap([*summary, worst]), self._hardest_contexts()]
        texts = [*self.notes, *(f"Warning: {text}" for text in self.warnings), self.recommendation]
        paragraphs = [textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in texts]
        return "\n\n".join([*tables, *paragraphs, self.code]).rstrip()

    def plot(self) -> "Figure":
        """Draws each method's difference from BN: in every context, and on average with its noise.

        Returns a matplotlib figure, open in pyplot. It needs the `plot` extra.
        """
        return draw_bars(self.rows, self.score_name, self._decimals)

    @property
    def _decimals(self) -> int:
        return decimals(self.score_name, self.rows[0]["mean"])

    def _hardest_contexts(self) -> str:
        """Each context's scores or, if there are many, those of the ones where BN does worst."""
        scores = {name: s for name, s in self.rows[0]["contexts"].items() if not np.isnan(s)}
        is_many = len(scores) > _CONTEXTS_SHOWN
        names = sorted(scores, key=scores.__getitem__)[:_CONTEXTS_SHOWN] if is_many else scores
        columns = [self._column(shorten(n), [r["contexts"][n] for r in self.rows]) for n in names]
        while is_many and len(self._wrap(columns)) > 1:
            columns.pop()
        hardest = f"The {len(columns)} hardest for bn of the {len(scores)} contexts"
        title = f"{hardest} (`rows` and `plot()` have all)" if is_many else "Each context"
        return f"{title}:\n" + "\n\n".join(self._wrap(columns))

    def _wrap(self, columns: list[list[str]]) -> list[str]:
        """Tables that fit the width, each with the methods' names in front."""
        first = [self.score_name, *(row["method"] for row in self.rows)]
        methods = [text.ljust(max(map(len, first))) for text in first]
        blocks = [methods]
        for column in columns:
            if len(blocks[-1][0] + column[0]) > _WIDTH and blocks[-1] is not methods:
                blocks.append(methods)
            blocks[-1] = [line + cell for line, cell in zip(blocks[-1], column, strict=True)]
        return ["\n".join(block) for block in blocks]

    def _column(self, title: str, values: list[float], form: str | None = None) -> list[str]:
        form = form or f".{self._decimals}f"
        return _aligned([title, *("-" if np.isnan(v) else format(v, form) for v in values)])


def summarize(outcomes: Outcomes) -> list[dict[str, Any]]:
    """A report's `rows`."""
    rows = []
    for method in outcomes.scores:
        scores, gain = outcomes.by_context(method), outcomes.gain(method, "bn")
        worst = int(np.argsort(scores)[0])  # NaN sorts last.
        harmed, scored = outcomes.harmed(method)
        row = {
            "method": method,
            "contexts": dict(zip(outcomes.names, scores.tolist(), strict=True)),
            "mean": float(known_mean(scores)),
            "worst": float(scores[worst]),
            "spread": deviation(outcomes.by_seed(method)),
            "gain": gain.points,
            "noise": gain.noise,
            "worst_context": "-" if np.isnan(scores[worst]) else outcomes.names[worst],
            "harmed": harmed / scored if scored else np.nan,
        }
        rows.append(row)
    return rows


def _aligned(cells: list[str]) -> list[str]:
    return [cell.rjust(2 + max(map(len, cells))) for cell in cells]

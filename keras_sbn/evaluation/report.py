"""What `compare` returns."""

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_sbn.evaluation.outcomes import METHODS, Outcomes, recommend
from keras_sbn.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100
_SUMMARY = ("mean", "worst", "spread", "gain", "noise")


@dataclass(frozen=True, repr=False)
class Report:
    """Held-out accuracy in percent, by method and context. Printing it gives the table.

    Attributes:
        rows: One dict a method, of plain values: `method`; `contexts`, from each name to its
            accuracy; their `mean` and `worst`; `spread`, the mean's standard deviation over the
            seeds; `gain`, the mean less BN's; and `noise`, two standard errors of the gain.
        choice: "bn", "bn+prior", "sbn" or "sbn-affine".
        recommendation: The choice and its reason, in words.
        warnings: Reasons for doubt, one sentence or a few each.
    """

    rows: list[dict[str, Any]]
    choice: str
    recommendation: str
    warnings: list[str]

    def __repr__(self) -> str:
        names = list(self.rows[0]["contexts"])
        columns = [_column(name, [row["contexts"][name] for row in self.rows]) for name in names]
        summary = [_column(key, [row[key] for row in self.rows]) for key in _SUMMARY]
        methods = [f"{text:<11}" for text in ("accuracy, %", *(row["method"] for row in self.rows))]
        blocks = [methods]
        # Many contexts wrap, and the summary stays in one piece.
        for column in [*columns, ["".join(cells) for cells in zip(*summary, strict=True)]]:
            if len(blocks[-1][0] + column[0]) > _WIDTH and blocks[-1] is not methods:
                blocks.append(methods)
            blocks[-1] = [line + cell for line, cell in zip(blocks[-1], column, strict=True)]
        notes = [*(f"Warning: {text}" for text in self.warnings), self.recommendation]
        parts = [*map("\n".join, blocks), *(textwrap.fill(note, _WIDTH) for note in notes)]
        return "\n\n".join(parts)

    def plot(self) -> "Figure":
        """Draws each method's difference from BN: in every context, and on average with its noise.

        Returns a matplotlib figure, open in pyplot. It needs the `plot` extra.
        """
        pyplot = import_extra("matplotlib.pyplot", "plot")
        base, *others = self.rows
        labels = [f"{name} ({value:.1f})" for name, value in base["contexts"].items()]
        labels.append(f"mean ({base['mean']:.1f})")
        size = 5.5 + 0.08 * max(map(len, labels)), 1.3 + 0.42 * len(labels)
        figure, axes = pyplot.subplots(figsize=size, layout="constrained")
        for index, (row, marker) in enumerate(zip(others, "sodx", strict=True)):
            gains = [row["contexts"][name] - value for name, value in base["contexts"].items()]
            places = np.arange(len(labels)) + 0.17 * (index - 1.5)
            style = {"color": f"C{index}", "marker": marker, "markersize": 5, "linestyle": ""}
            axes.plot(gains, places[:-1], label=row["method"], **style)
            axes.errorbar(row["gain"], places[-1], xerr=row["noise"], **style)
        axes.axvline(0, color="black", linewidth=0.8)
        for line in range(1, len(labels)):
            axes.axhline(
                line - 0.5, color="0.5" if line == len(labels) - 1 else "0.9", linewidth=0.8
            )
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_xlabel("points of accuracy over BN; bars show the noise")
        axes.set_ylabel("context (BN's accuracy, %)")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return figure


def make_report(outcomes: Outcomes, warnings: list[str]) -> Report:
    rows = []
    for method in METHODS:
        accuracies, gain = outcomes.by_context(method), outcomes.gain(method, "bn")
        rows.append(
            {
                "method": method,
                "contexts": dict(zip(outcomes.names, accuracies.tolist(), strict=True)),
                "mean": float(np.nanmean(accuracies)),
                "worst": float(np.nanmin(accuracies)),
                "spread": float(outcomes.by_seed(method).std(ddof=1)),
                "gain": gain.points,
                "noise": gain.noise,
            }
        )
    return Report(rows, *recommend(outcomes), warnings)


def _column(title: str, values: list[float]) -> list[str]:
    form = "+.1f" if title == "gain" else ".1f"
    cells = [title, *("-" if np.isnan(value) else format(value, form) for value in values)]
    return [cell.rjust(2 + max(map(len, cells))) for cell in cells]

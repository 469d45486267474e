"""A picture of a report's rows: each method's difference from BN, context by context."""

from typing import TYPE_CHECKING, Any

import numpy as np

from keras_sbn.evaluation.outcomes import ACCURACY
from keras_sbn.evaluation.titles import shorten
from keras_sbn.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 80


def draw_bars(rows: list[dict[str, Any]], score_name: str, decimals: int) -> "Figure":
    """One panel per method, with a bar per context, from the hardest for BN to the easiest."""
    pyplot = import_extra("matplotlib.pyplot", "plot")
    base, *others = rows
    scores = {name: score for name, score in base["contexts"].items() if not np.isnan(score)}
    names = sorted(scores, key=scores.__getitem__)
    labels = [f"{shorten(name)} ({scores[name]:.{decimals}f})" for name in names]
    labels = labels if len(labels) <= _MOST_LABELS else []
    width = np.clip(1.5 + 0.17 * len(names), 6.5, 15)
    height = 0.8 + 1.5 * len(others) + 0.07 * max(map(len, labels), default=0)
    figure, panels = pyplot.subplots(
        max(len(others), 1),
        sharex=True,
        sharey=True,
        squeeze=False,
        figsize=(width, height),
        layout="constrained",
    )
    for axes, row in zip(panels.flat, others, strict=False):
        gains = np.array([row["contexts"][name] - scores[name] for name in names])
        axes.bar(range(len(names)), gains, color=np.where(gains < 0, "C3", "C0"))
        axes.axhline(0, color="black", linewidth=0.8)
        gain, noise = row["gain"], row["noise"]
        axes.axhline(gain, color="0.3", linewidth=0.8, linestyle="--")
        if np.isfinite(noise):
            axes.axhspan(gain - noise, gain + noise, color="0.88", zorder=0)
        summary = f"mean {gain:+.{decimals}f}, noise {noise:.{decimals}f}"
        title = f"{row['method']}: {summary}, {row['harmed']:.0%} harmed"
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    axes = panels[-1, 0]
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize="small", parse_math=False)
    axes.set_xlim(-0.7, len(names) - 0.3)
    axes.set_xlabel(f"context, by BN's {score_name}")
    unit = "points of accuracy" if score_name == ACCURACY else f"gain in {score_name}"
    figure.supylabel(f"{unit} over BN", fontsize="medium")
    return figure

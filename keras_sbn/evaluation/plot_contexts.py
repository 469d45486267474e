"""A picture of where a model's contexts differ, and of how many rows each has seen."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_sbn.contexts.names import check_named, read_names
from keras_sbn.contexts.table import table_of
from keras_sbn.evaluation.context_summary import ContextSummary, summarize_contexts
from keras_sbn.evaluation.titles import shorten
from keras_sbn.extras import import_extra
from keras_sbn.statistics.cautions import FEW_ROWS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PLAIN, _FEW, _UNSEEN, _BROKEN = "#4c78a8", "#f28e2b", "#bbbbbb", "#d62728"
_FONT = 8
_CHARACTER = 0.07  # Inches, as are all sizes here.
# The scales reach at least this far, so that noise does not look like a difference.
_LEAST_SCALE = 0.5


def plot_contexts(
    model: keras.Model, *, context_names: Iterable[str] | None = None, context: Any = None
) -> "Figure":
    """Draws how far apart the contexts' statistics lie in each layer, and the rows each has seen.

    A cell is the distance of a context k from the statistics of all rows pooled, which are those
    that one `BatchNormalization` would keep. With the mean taken over channels, it is

        sqrt(mean(((mean_k - mean_pooled)^2 + (std_k - std_pooled)^2) / std_pooled^2))

    That is how far its standardized values would move if BN took the layer's place. A large
    distance shows that SBN changes the activations, not that it raises accuracy. The bars on the
    right are each layer's distance over all rows. Those on top are `samples_seen`, pale from the
    fewest to the most where layers differ. No data is needed.

    Orange marks a context with under 20 rows. Grey was never seen, so its rows count as unknown.
    Red holds NaN or inf.

    Args:
        model: A `ContextModel`, or a built model with `SupervisedBatchNormalization` layers at any
            depth.
        context_names: One label per context, in the order of the ids. None shows a
            `ContextModel`'s names, or else the ids.
        context: For a `ContextModel`, the name or names to show. None shows all.

    Returns:
        A matplotlib figure, open in pyplot, whose size grows with the layers and contexts.

    Raises:
        ValueError: If `model` has no built SBN layer, or the names do not match its contexts.
        ImportError: Without the `plot` extra.

    Example:
        ```python
        import keras
        import numpy as np
        from keras_sbn import SupervisedBatchNormalization, plot_contexts, recalibrate

        inputs = [keras.Input((3,)), keras.Input((), dtype="int32")]
        model = keras.Model(inputs, SupervisedBatchNormalization(3)(inputs))
        site = np.arange(100) % 2
        recalibrate(model, [np.random.normal(size=(100, 3)) + site[:, None], site], verbose=0)
        plot_contexts(model, context_names=["north", "south", "west"]).savefig("contexts.png")
        ```
    """
    pyplot = import_extra("matplotlib.pyplot", "plot")
    summary = summarize_contexts(model)
    if context_names is None and table_of(model) is not None:
        context_names = map(str, model.contexts)
    names = _check_names(context_names, summary.rows.shape[1])
    if context is not None:
        columns = _columns(model, context)
        summary, names = summary.only(columns), [names[k] for k in columns]
    num_layers, num_contexts = summary.rows.shape
    layers = [shorten(name, 44) for name in summary.layers]

    width = max(3.2, min(0.9 * num_contexts, 7.2), 0.15 * num_contexts)
    height = max(0.6, min(0.32 * num_layers, 5), 0.15 * num_layers)
    column, longest = width / num_contexts, _CHARACTER * max(map(len, names))
    turned, tall = longest > column - 0.05, num_layers > 30
    margin = (longest if turned else 0.15) * (2 if tall else 1)
    size = width + max(0.7, _CHARACTER * max(map(len, layers))) + 2.4, height + margin + 2.3
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = figure.subplot_mosaic(
        [["rows", "key"], ["distance", "overall"]],
        width_ratios=[width, 1.9],
        height_ratios=[1.6, height],
    )
    cells = panels["distance"]
    panels["rows"].sharex(cells)
    _draw_rows(panels["rows"], summary, column)
    _draw_overall(panels["overall"], summary)
    _draw_distances(cells, summary, column)
    _draw_key(panels["key"], cells, summary)

    cells.set_yticks(range(num_layers), layers, parse_math=False)
    cells.tick_params(length=0, labeltop=True, labelbottom=tall)
    cells.set_xticks(range(num_contexts), names, parse_math=False, rotation=90 if turned else 0)
    for axes in panels.values():
        axes.tick_params(labelsize=_FONT)
    return figure


def _check_names(names: Iterable[str] | None, num_contexts: int) -> list[str]:
    if names is None:
        return [str(k) for k in range(num_contexts)]
    ordered = isinstance(names, Iterable) and not isinstance(names, str | bytes | set | dict)
    listed = list(names) if ordered else []
    if len(listed) != num_contexts:
        raise ValueError(
            f"Argument `context_names` must list {num_contexts} names, in the order of the ids. "
            f"Received: context_names={names!r}"
        )
    return [shorten(str(name)) for name in listed]


def _columns(model: keras.Model, context: Any) -> list[int]:
    if table_of(model) is None:
        raise ValueError(
            f"Argument `context` takes the names of a `ContextModel`, but '{model.name}' has only "
            "ids. To label those, pass `context_names`."
        )
    wanted = check_named(read_names(context)[0])
    if not wanted:
        raise ValueError(f"Argument `context` must hold a name. Received: context={context!r}")
    model.encode(wanted)  # Raises for a name that the model lacks.
    return [model.contexts.index(name) for name in wanted]


def _draw_rows(axes: "Axes", summary: ContextSummary, column: float) -> None:
    # Layers disagree where some are frozen or shared.
    fewest, most = np.nanmin(summary.rows, axis=0), np.nanmax(summary.rows, axis=0)
    short = most < FEW_ROWS  # Where it has seen most, or one frozen layer would flag them all.
    ids, colors = range(len(most)), np.where(short, _FEW, _PLAIN)
    axes.bar(ids, fewest, color=colors)
    axes.bar(ids, most - fewest, bottom=fewest, color=colors, alpha=0.35)
    labels = [
        "never seen" if high == 0 else " to ".join(dict.fromkeys([_count(low), _count(high)]))
        for low, high in zip(fewest, most, strict=True)
    ]
    longest = _CHARACTER * max(map(len, labels))
    turned = longest > column
    for k, label in enumerate(labels):
        axes.annotate(
            label,
            (k, most[k]),
            xytext=(0, 2),
            textcoords="offset points",
            ha="center",
            va="bottom",
            fontsize=_FONT,
            rotation=90 if turned else 0,
            color="#b85c00" if short[k] else "black",
            fontweight="bold" if short[k] else "normal",
        )
    room = min(longest, 1) if turned else 0.2
    axes.set_ylim(0, max(most.max(), 1) * 1.6 / (1.55 - room))
    axes.set_title("Rows seen", fontsize=_FONT + 1, loc="left")
    axes.tick_params(left=False, labelleft=False, bottom=False, labelbottom=False)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _count(rows: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rows >= 0.9995 * unit:
            return f"{rows / unit:.3g}{suffix}"
    return f"{rows:.3g}"


def _draw_distances(axes: "Axes", summary: ContextSummary, column: float) -> None:
    distance = summary.distance
    # Statistics of few rows can lie anywhere, and would wash out all the rest.
    trained = distance[summary.rows >= FEW_ROWS]
    trained = trained if np.isfinite(trained).any() else distance
    top = np.nanmax(trained, initial=_LEAST_SCALE)
    style = {"aspect": "auto", "interpolation": "nearest"}
    axes.imshow(distance, cmap="viridis", vmin=0, vmax=top, **style)  # type: ignore[arg-type]
    to_rgba = import_extra("matplotlib.colors", "plot").to_rgba
    gaps = np.zeros((*distance.shape, 4))
    gaps[summary.rows == 0] = to_rgba(_UNSEEN)
    gaps[_broken(summary)] = to_rgba(_BROKEN)
    axes.imshow(gaps, **style)  # type: ignore[arg-type]
    if column >= 0.4:
        for i, k in np.argwhere(np.isfinite(distance)):
            value = distance[i, k]
            axes.text(
                k,
                i,
                f"{value:.2f}" if value < 10 else _count(value),
                ha="center",
                va="center_baseline",
                fontsize=_FONT,
                color="black" if value > 0.55 * top else "white",
                in_layout=False,
            )


def _broken(summary: ContextSummary) -> np.ndarray:
    return (summary.rows > 0) & np.isnan(summary.distance)


def _draw_overall(axes: "Axes", summary: ContextSummary) -> None:
    num_layers = len(summary.layers)
    axes.barh(range(num_layers), summary.overall, color=_PLAIN)
    axes.set_xlim(0, 1.05 * np.nanmax(summary.overall, initial=_LEAST_SCALE))
    axes.set_ylim(num_layers - 0.5, -0.5)
    axes.set_yticks([])
    axes.set_xlabel("Distance over all rows", fontsize=_FONT + 1)
    axes.tick_params(labeltop=num_layers > 30)
    axes.grid(axis="x", alpha=0.4)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_key(axes: "Axes", cells: "Axes", summary: ContextSummary) -> None:
    axes.set_axis_off()
    image = cells.images[0]
    beyond = (summary.distance > image.get_clim()[1]).any()
    scale = axes.inset_axes((0, 0.14, 1, 0.08))
    axes.figure.colorbar(
        image, cax=scale, orientation="horizontal", extend="max" if beyond else "neither"
    )
    scale.set_title("Distance from the pooled\nstatistics, in deviations", fontsize=_FONT + 1)
    scale.tick_params(labelsize=_FONT)
    patch = import_extra("matplotlib.patches", "plot").Patch
    most = np.nanmax(summary.rows, axis=0)
    handles = [
        patch(color=color, label=label)
        for color, label, where in (
            (_FEW, "few rows", (most > 0) & (most < FEW_ROWS)),
            (_UNSEEN, "never seen", summary.rows == 0),
            (_BROKEN, "not finite", _broken(summary)),
        )
        if where.any()
    ]
    if handles:
        axes.legend(handles=handles, loc="upper left", fontsize=_FONT, frameon=False, borderpad=0)

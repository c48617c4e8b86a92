"""The plots of the report and the stay pages, as SVG data URLs. They are narrow, to remain legible on a phone."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
lazy from sklearn.metrics import precision_recall_curve, roc_curve

from efficare.evaluation.decisions import compute_net_benefit
from efficare.evaluation.predictions import Predictions
from efficare.inference.attribution.changes import Change

INCREASE_COLOR = "#c2410c"
DECREASE_COLOR = "#2563eb"
GREY = "#9ca3af"
DARK_GREY = "#374151"
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.prop_cycle": "cycler(color=['#0f766e', '#d97706', '#7c3aed', '#64748b'])",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "efficare",
}
# Curves are sampled on this grid, so that no plotted point corresponds to an individual patient.
GRID = np.linspace(0, 1, 101)
MAX_LABEL_LENGTH = 28
MAX_TEXT_CATEGORIES = 4
HOURS_PER_BIN = 4
CURVE_INCHES = 2.6
ITEM_INCHES = 1.0


def as_data_url[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> str:
        svg = io.BytesIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*arguments, **options).savefig(svg, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return wrapper


def truncate_label(label: str) -> str:
    """Truncate a long label in the middle, since long names often differ only at the end."""
    label = " ".join(label.split())
    half = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[:half]}…{label[1 - half :]}"


def create_square_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure((3.4, 3.2))
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure, axes


@as_data_url
def plot_roc(models: Mapping[str, Predictions]) -> Figure:
    figure, axes = create_square_figure("ROC curve", "1 − specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    for title, predictions in models.items():
        false_positive_rate, sensitivity, _ = roc_curve(predictions.label, predictions.prediction)
        axes.plot([0, *GRID], [0, *np.interp(GRID, false_positive_rate, sensitivity)], label=title)
    axes.legend(loc="lower right")
    return figure


@as_data_url
def plot_precision_recall(models: Mapping[str, Predictions]) -> Figure:
    figure, axes = create_square_figure("Precision–recall curve", "Sensitivity (recall)", "PPV (precision)")
    for predictions in models.values():
        precision, recall, _ = precision_recall_curve(predictions.label, predictions.prediction)
        axes.plot(GRID[1:], precision[::-1][np.searchsorted(recall[::-1], GRID[1:])])
    axes.plot([0, 1], [predictions.label.mean()] * 2, ":", color=GREY)
    axes.set_ylim(0, 1.03)
    return figure


@as_data_url
def plot_calibration(bins: Sequence[Mapping[str, float]]) -> Figure:
    figure, axes = create_square_figure("Calibration plot", "Mean predicted risk", "Observed rate")
    predicted, observed = ([risk_bin[name] for risk_bin in bins] for name in ("mean_risk", "observed_rate"))
    axis_limit = max([0.01, *predicted, *observed])
    axes.plot([0, axis_limit], [0, axis_limit], ":", color=GREY)
    axes.plot(predicted, observed, "o-")
    return figure


@as_data_url
def plot_decision_curve(models: Mapping[str, Predictions], threshold: float) -> Figure:
    figure = Figure((4.4, 3.2))
    axes = figure.add_subplot(title="Decision curve", xlabel="Risk threshold", ylabel="Net benefit per 100 predictions")
    thresholds = GRID[1:] * min(0.99, 2.5 * threshold)
    for title, predictions in models.items():
        axes.plot(thresholds, 100 * compute_net_benefit(predictions, thresholds), label=title)
    flag_all = replace(predictions, prediction=np.ones(len(predictions.label)))
    axes.plot(thresholds, 100 * compute_net_benefit(flag_all, thresholds), "--", color=GREY, label="Flag all")
    axes.axhline(0, color="black", linewidth=0.8, label="Flag none")
    axes.axvline(threshold, color=GREY, linestyle=":")
    max_benefit = 100 * predictions.label.mean()
    axes.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * max_benefit, 1.05 * max_benefit))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper right")
    return figure


@as_data_url
def plot_filter_activations(source: str, activation: np.ndarray) -> Figure:
    figure = Figure((3.4, 2))
    axes = figure.add_subplot(title=truncate_label(source), xlabel="Filter rank", ylabel="Activation")
    axes.bar(np.arange(len(activation)) + 1, np.sort(activation)[::-1] / max(activation.sum(), 1e-9), width=1)
    axes.set_ylim(0, None if activation.any() else 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@as_data_url
def plot_relevance(title: str, rows: pd.DataFrame, unit: str) -> Figure:
    is_slot = rows.in_the_hour == "running statistics"
    keys = [
        rows.source.map(truncate_label),
        "within hour: " + rows.in_the_hour[~is_slot],
        "across hours: " + rows.over_hours[~is_slot],
    ]
    if is_slot.any():
        keys.append("slot feature: " + rows.over_hours[is_slot])
    groups = [rows.groupby(key, sort=False)[["raising", "lowering"]].sum() for key in keys]
    sums = pd.concat(groups)
    y = np.arange(len(sums)) + np.repeat(np.arange(len(groups)), list(map(len, groups))) * 0.7
    figure = Figure((4.2, 0.9 + 0.19 * y[-1]))
    axes = figure.add_subplot(title=title, xlabel=f"Contribution ({unit})")
    axes.barh(y, sums.raising, color=INCREASE_COLOR)
    axes.barh(y, sums.lowering, color=DECREASE_COLOR)
    axes.set_yticks(y, sums.index)
    axes.set_ylim(y[-1] + 0.8, -0.8)
    return figure


@as_data_url
def plot_trajectory(
    curves: Mapping[str, np.ndarray],
    explained_at: int,
    is_risk: bool,
    changes: Sequence[Change],
    items: Sequence[pd.DataFrame],
) -> Figure:
    """Plot the prediction curves, with the first one's changes marked, above each item's events by hour."""
    heights = [CURVE_INCHES, *[ITEM_INCHES] * len(items)]
    figure = Figure((5.4, 0.6 + sum(heights)))
    top, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for title, values in curves.items():
        top.plot(np.arange(len(values)) + 1, values, label=title)
    top.axvline(explained_at, color=GREY, linestyle=":")
    top.margins(y=0.12)
    top.set(title="Predicted risk" if is_risk else "Prediction", xlim=(0, None))
    if is_risk:
        top.set_ylim(0, None)
        top.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, events in zip(panels, items, strict=True):
        plot_item(axes, events)
    for number, change in enumerate(changes, 1):
        color = INCREASE_COLOR if change.after > change.before else DECREASE_COLOR
        badge = {"boxstyle": "circle,pad=0.2", "facecolor": color, "linewidth": 0}
        top.annotate(str(number), (change.hour, change.after), color="white", ha="center", va="center", bbox=badge)
        for axes in (top, *panels):
            axes.axvline(change.hour, color=color, alpha=0.25, zorder=0)
    figure.axes[-1].set_xlabel("Hours since admission")
    if len(curves) > 1:
        figure.legend(loc="outside upper right", ncols=2 if max(map(len, curves)) < 30 else 1)
    return figure


def plot_item(axes: Any, events: pd.DataFrame) -> None:
    """Plot an item's events, each at the first hour whose prediction uses it."""
    axes.set_title(truncate_label(events.name.iloc[0]), fontsize=9, pad=2)
    numbers = events.dropna(subset="number")
    if len(numbers):
        axes.step(numbers.hour + 1, numbers.number, ".-", where="post", color=DARK_GREY, linewidth=0.8, markersize=4)
        axes.yaxis.set_major_locator(MaxNLocator(3))
        return
    texts = events.value.fillna("charted")
    categories = texts.where(texts.isin(texts.value_counts().index[:MAX_TEXT_CATEGORIES]), "other")
    codes, names = pd.factorize(categories)
    axes.plot(events.hour + 1, codes, ".", color=DARK_GREY, markersize=4)
    axes.set_yticks(range(len(names)), list(map(truncate_label, names)), fontsize=7)
    axes.set_ylim(-0.5, len(names) - 0.5)


@as_data_url
def plot_attribution_totals(events: pd.DataFrame, hours: int) -> Figure:
    figure = Figure((5, 2.9))
    axes = figure.add_subplot(xlabel="Hours since admission", title=f"Attribution per {HOURS_PER_BIN} hours, by source")
    edges = np.arange(0, hours + HOURS_PER_BIN, HOURS_PER_BIN)
    sources = dict(list(events.groupby("source")))
    steps = [
        axes.stairs(np.histogram(rows.hour, edges, weights=rows.attribution)[0], edges, baseline=None, linewidth=1.8)
        for rows in sources.values()
    ]
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set_xlim(0, hours)
    figure.legend(steps, list(map(truncate_label, sources)), loc="outside lower center", ncols=3)
    return figure


@as_data_url
def plot_attribution_timeline(events: pd.DataFrame, names: Sequence[str], hours: int) -> Figure:
    """Plot the paper's Figure 5: one marker per item and hour, sized by its attribution."""
    figure = Figure((6.4, 0.9 + 0.24 * len(names)))
    axes = figure.add_subplot(xlabel="Hours since admission")
    markers = events[events.name.isin(names)].groupby(["name", "hour"], as_index=False).attribution.sum()
    size = 3 + 170 * markers.attribution.abs() / max(markers.attribution.abs().max(), 1e-9)
    colors = np.where(markers.attribution > 0, INCREASE_COLOR, DECREASE_COLOR)
    y = markers.name.map(list(names).index)
    axes.scatter(markers.hour + 0.5, y, size, colors, alpha=0.75, linewidths=0, clip_on=False)
    axes.set_yticks(range(len(names)), list(map(truncate_label, names)))
    axes.set(xlim=(0, hours), ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.grid(axis="y", color="#e5e7eb")
    return figure

"""Per-stay pages with the risk over time and the attributions of one prediction. They contain patient data."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from efficare.data.encoded import EncodedEvents
from efficare.data.vocabulary import UNKNOWN, Vocabulary
from efficare.inference.attribution.changes import Cause, Change, find_largest_changes
from efficare.inference.attribution.gradients import AttributionTarget
from efficare.inference.attribution.tables import DEMOGRAPHICS_SOURCE, describe_events, read_events_with_values
from efficare.inference.batch import predict_hours
from efficare.inference.context import InferenceContext
from efficare.report import figures
from efficare.report.html import get_outcome_title, write_page
from efficare.tasks.types import Binary
from efficare.utils.locations import get_arrow_arguments

INDEX = "index.html"
MAX_TABLE_ITEMS = 8
MAX_TIMELINE_ITEMS = 16
MAX_PLOTTED_ITEMS = 6
MAX_CURVES = 3


def get_page_name(stay_id: str) -> str:
    """Return a safe, unique file name: ids may contain any character, and file systems may be case-insensitive."""
    sanitized_id = re.sub(r"[^a-z0-9_-]", "_", stay_id.lower())[:60]
    suffix = "" if sanitized_id == stay_id else "-" + hashlib.sha256(stay_id.encode()).hexdigest()[:8]
    return f"stay-{sanitized_id}{suffix}.html"


def write_stay_pages(
    output_directory: Path, context: InferenceContext, target: AttributionTarget, summaries: pd.DataFrame, count: int
) -> list[str]:
    """Write pages for the `count` stays with the highest outputs, and return their relative paths, index page first.

    `summaries` has one row per stay of `context`.
    """
    task = target.task
    to_output = expit if task.kind.predicts_probabilities else np.asarray
    selected = summaries.nlargest(count, "logit")
    selected = selected.assign(prediction=to_output(selected.logit), baseline=to_output(selected.baseline_logit))
    stays = [stay | {"page": get_page_name(str(stay["stay_id"]))} for stay in selected.to_dict("records")]
    if not stays:
        return []
    title = target.column if task.kind.class_names else get_outcome_title(task)
    common_content: dict[str, Any] = {"title": title, "task": task, "stays": stays}
    source = get_arrow_arguments(output_directory / "attributions.parquet")
    for rank, (row, stay) in enumerate(zip(selected.index, stays, strict=True)):
        attributions = pq.read_table(**source, filters=[("stay_id", "=", stay["stay_id"])]).to_pandas()
        content = common_content | summarize_attributions(attributions, stay["hour"])
        content |= build_trajectory_section(context.select_rows(np.array([row])), target, title, stay["hour"])
        stay["top_item_names"] = [item["name"] for item in content["increasing_items"][:3]]
        write_page(output_directory / "pages" / stay["page"], "stay.html", stay=stay, rank=rank, **content)
    write_page(output_directory / INDEX, "index.html", explained_count=len(summaries), **common_content)
    return [INDEX, *(f"pages/{stay['page']}" for stay in stays)]


def build_trajectory_section(
    context: InferenceContext, target: AttributionTarget, title: str, explained_at: int
) -> dict[str, Any]:
    """Return the template context for a single stay's curve, largest changes, their causes, and caveats."""
    bundle = context.bundle
    encoded, formatted_values = read_events_with_values(context.dataset, bundle.vocabulary, context.stays)
    unknown_fraction = float(np.count_nonzero(encoded.token == UNKNOWN) / max(1, len(formatted_values)))
    predicted = predict_hours(bundle, context.stays, [encoded])
    curves = {title: predicted[target.column]}
    if isinstance(target.task.kind, Binary):
        binary_tasks = [other for other in bundle.tasks if isinstance(other.kind, Binary)]
        curves |= {get_outcome_title(other): predicted[other.columns[0]] for other in binary_tasks[:MAX_CURVES]}
    changes = find_largest_changes(bundle, target, context.stays, encoded, predicted[target.column])
    events = build_event_table(bundle.vocabulary, encoded, formatted_values)
    causes = sorted((cause for change in changes for cause in change.causes), key=lambda cause: -abs(cause.effect))
    plotted_items = list(dict.fromkeys(cause.item for cause in causes))[:MAX_PLOTTED_ITEMS]
    items = [events[events["item"] == item] for item in plotted_items]
    is_risk = target.task.kind.predicts_probabilities
    return {
        "caveats": context.list_caveats(unknown_fraction),
        "trajectory_figure": figures.plot_trajectory(curves, explained_at, is_risk, changes, items),
        "changes": [(change, [describe_cause(cause, change, events) for cause in change.causes]) for change in changes],
    }


def build_event_table(vocabulary: Vocabulary, encoded: EncodedEvents, formatted_values: pa.Array) -> pd.DataFrame:
    """Return the in-vocabulary events, each with the hour in which it became available."""
    (rows,) = np.nonzero(encoded.token != UNKNOWN)
    known_events = encoded.take(rows)
    table = describe_events(vocabulary, known_events, formatted_values.take(rows)).to_pandas()
    return table.assign(hour=known_events.hour, number=known_events.value, item=vocabulary.items[known_events.token])


def describe_cause(cause: Cause, change: Change, events: pd.DataFrame) -> dict[str, Any]:
    item_events = events[events["item"] == cause.item].fillna({"value": "charted"})
    previous_values = item_events.value[item_events.hour < change.hour - 1]
    return {
        "name": item_events.name.iloc[0],
        "previous_value": previous_values.iloc[-1] if len(previous_values) else None,
        "current_values": item_events.value[item_events.hour == change.hour - 1].unique().tolist(),
        "effect": cause.effect,
    }


def summarize_attributions(attributions: pd.DataFrame, hour: int) -> dict[str, Any]:
    """Return the template context that summarizes the attributions of the prediction at `hour`."""
    events = attributions[attributions.source != DEMOGRAPHICS_SOURCE]
    totals = attributions.groupby(["source", "name"]).attribution.sum()
    magnitudes = events.attribution.abs().groupby(events.name).sum().nlargest(MAX_TIMELINE_ITEMS)
    names = events.groupby("name").attribution.sum()[magnitudes.index].sort_values(ascending=False).index
    return {
        "totals_figure": figures.plot_attribution_totals(events, hour) if len(events) else None,
        "timeline_figure": figures.plot_attribution_timeline(events, list(names), hour) if len(events) else None,
        "increasing_items": list(describe_items(attributions, totals[totals > 0].nlargest(MAX_TABLE_ITEMS))),
        "decreasing_items": list(describe_items(attributions, totals[totals < 0].nsmallest(MAX_TABLE_ITEMS))),
        "max_abs_total": totals.abs().max(),
    }


def describe_items(attributions: pd.DataFrame, totals: pd.Series) -> Iterator[dict[str, Any]]:
    """Describe each item by its event count and value range, since its total attribution covers all its events."""
    for (source, name), total in zip(totals.index, totals, strict=True):
        rows = attributions[(attributions.source == source) & (attributions.name == name)]
        values = rows.value.fillna("")
        numbers = pd.to_numeric(values[rows.bin.notna()].str.split().str[0])
        value_range = f"{numbers.min():g} to {numbers.max():g}" if numbers.nunique() > 1 else None
        yield {"name": name, "total": total, "event_count": len(rows), "range": value_range, "latest": values.iloc[-1]}

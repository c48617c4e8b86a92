"""Model diagnostics for the report: top features, filters, relevance and embedding neighbors."""

from typing import Any

import numpy as np
import pandas as pd

from efficare.evaluation.predictions import predict_samples
from efficare.inference.attribution import global_attribution
from efficare.inference.attribution.gradients import AttributionTarget, Explainer
from efficare.inference.attribution.tables import explain_stays
from efficare.inference.context import InferenceContext
from efficare.report import figures
from efficare.report.html import get_attribution_unit, get_outcome_title
from efficare.tasks.base import Task

MAX_DIAGNOSTIC_STAYS = 400
MAX_EXPLAINED_STAYS = 300
MAX_DISPLAYED_ROWS = 10


def get_split_context(context: InferenceContext, split: str) -> InferenceContext:
    has_stays = context.dataset.manifest.splits[split].stays
    return InferenceContext(context.model, context.bundle, context.dataset, split) if has_stays else context


def compute_top_features(context: InferenceContext, task: Task) -> dict[str, Any] | None:
    """Rank tokens by attribution to the first column, in validation stays with above-average label and prediction."""
    context = get_split_context(context, "val")
    stay, hour, label, prediction, *_ = predict_samples(context, [task])[task.name]
    observed = task.kind.to_label_matrix(label)[:, 0]
    predicted = task.kind.to_output_columns(prediction)[:, 0]
    (rows,) = np.nonzero((observed * len(observed) > observed.sum()) & (predicted * len(observed) > predicted.sum()))
    rows = rows[np.unique(stay[rows], return_index=True)[1]][:MAX_EXPLAINED_STAYS]
    if not len(rows):
        return None
    explainer = Explainer(context.bundle, AttributionTarget(task))
    table = context.table.take(stay[rows])
    attributions, _ = explain_stays(explainer, context.dataset, table, hour[rows])
    totals = global_attribution.compute_top_tokens(attributions.to_pandas(), table, context.bundle.vocabulary)
    if not len(totals):
        return None
    totals["per_stay"] = totals.total_attribution / len(rows)
    rankings = {
        column: {
            "increase": totals[totals[column] > 0].nlargest(MAX_DISPLAYED_ROWS, column).to_dict("records"),
            "decrease": totals[totals[column] < 0].nsmallest(MAX_DISPLAYED_ROWS, column).to_dict("records"),
        }
        for column in ("per_stay", "mean_attribution")
    }
    return {"stay_count": len(rows), "rankings": rankings}


def build_diagnostics(context: InferenceContext) -> dict[str, Any]:
    context = get_split_context(context, "train").sample(MAX_DIAGNOSTIC_STAYS)
    filters = global_attribution.compute_filter_activations(context)
    relevance = global_attribution.compute_relevance(context)
    vocabulary = context.bundle.vocabulary
    token_names = pd.unique(vocabulary.display_names[np.argsort(-vocabulary.table["events"].to_numpy())])
    relevance_figures = {}
    for task in context.bundle.tasks:
        rows = relevance[relevance.task == task.name]
        if rows.raising.any():
            title = get_outcome_title(task)
            relevance_figures[title] = figures.plot_relevance(title, rows, get_attribution_unit(task))
    return {
        "diagnostic_stay_count": len(context.stays),
        "filter_groups": [
            {
                "source": source,
                "figure": figures.plot_filter_activations(str(source), rows.activation.to_numpy()),
                "filter_count": len(rows),
                "inactive_count": int((rows.activation == 0).sum()),
                "rows": rows[rows.activation > 0].nlargest(MAX_DISPLAYED_ROWS, "activation").to_dict("records"),
            }
            for source, rows in filters.groupby("source", sort=False)
        ],
        "relevance_figures": relevance_figures,
        "nearest_tokens": {
            name: global_attribution.find_nearest_tokens(context.bundle, name, 4).token.tolist()
            for name in token_names[:MAX_DISPLAYED_ROWS]
        },
    }

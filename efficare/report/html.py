"""Renders HTML pages from templates. All data is escaped, and pages load no external resources."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from efficare.data.dataset import describe_split
from efficare.evaluation.primary_metrics import format_metric
from efficare.tasks.base import TaskSpec
from efficare.utils.outputs import write_file_atomically

# The clinical terms for built-in task titles. The titles themselves are stored in bundles, so they cannot change.
OUTCOME_TITLES = {"Death in hospital": "In-hospital mortality", "Remaining stay": "Remaining length of stay"}


def get_outcome_title(task: TaskSpec) -> str:
    return OUTCOME_TITLES.get(task.title, task.title)


def capitalize_first(text: str) -> str:
    """Capitalize the first letter and, unlike `str.capitalize`, preserve acronyms."""
    return text[:1].upper() + text[1:]


def format_with_interval(estimate: Mapping[str, Any]) -> str:
    """Format an estimate's `value` and `interval`, either of which may be None."""
    bounds = " to ".join(map(format_metric, estimate["interval"] or [None]))
    return f"{format_metric(estimate['value'])} (95% CI {bounds})".replace("-", "−")


def format_percent(fraction: float | None) -> str:
    return "–" if fraction is None or math.isnan(fraction) else f"{fraction:.1%}"


def format_signed(number: float, decimals: int = 2) -> str:
    return f"{number:+.{decimals}f}".replace("-", "−")


def format_prediction_change(change: float, task: TaskSpec) -> str:
    if task.kind.predicts_probabilities:
        return f"{format_signed(100 * change, 1)} percentage points"
    return ("−" if change < 0 else "+") + format_prediction(abs(change), task)


def get_attribution_unit(task: TaskSpec) -> str:
    return "log-odds" if task.kind.predicts_probabilities else task.kind.unit or "the outcome's unit"


def format_prediction(value: float, task: TaskSpec) -> str:
    if task.kind.predicts_probabilities:
        return format_percent(value)
    return f"{value:,.0f} {task.kind.unit}" if task.kind.unit else f"{value:,.4g}"


@cache
def get_template_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "capitalize_first": capitalize_first,
        "describe_split": describe_split,
        "format_count": "{:,.0f}".format,
        "format_metric": format_metric,
        "format_percent": format_percent,
        "format_prediction": format_prediction,
        "format_prediction_change": format_prediction_change,
        "format_signed": format_signed,
        "format_with_interval": format_with_interval,
        "get_attribution_unit": get_attribution_unit,
        "get_outcome_title": get_outcome_title,
    }
    return environment


def write_page(path: Path, template: str, private: bool = True, **content: object) -> None:
    with write_file_atomically(path, private=private) as temporary:
        temporary.write_text(get_template_environment().get_template(template).render(content), "utf-8")

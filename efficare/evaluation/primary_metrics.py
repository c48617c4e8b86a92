"""The primary metrics of each task, and their formatting."""

from collections.abc import Mapping
from typing import Any

from efficare.tasks.base import Task


def get_primary_metrics(task: Task) -> dict[str, str]:
    """Return the keys of the task's primary metrics, by display title."""
    return ({"Utility": "utility"} if task.has_utility else {}) | task.kind.primary_metrics


def format_metric(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


def format_estimate(estimate: Mapping[str, Any]) -> str:
    value, interval = format_metric(estimate["value"]), estimate["interval"]
    return f"{value} ({format_metric(interval[0])}, {format_metric(interval[1])})" if interval else value

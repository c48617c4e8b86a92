"""Result tables of `evaluate`, `crossval` and `ablate`, for the console and Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.bootstrap import compute_paired_differences, summarize_metrics, summarize_replicates
from efficare.evaluation.primary_metrics import format_estimate, format_metric, get_primary_metrics
from efficare.evaluation.results import Results
from efficare.tasks.base import Task
from efficare.tasks.metrics import Metrics, Replicates
from efficare.utils.console import escape_markdown, log_info, print_table
from efficare.utils.outputs import write_file_atomically, write_json

MAX_DISPLAYED_SITES = 20
VERDICT_MARKERS = {"better": " ▲", "worse": " ▼"}
CI_LEGEND = "In parentheses: 95% CI, patient-level bootstrap. ▲ and ▼ mark significantly better or worse performance"
LEGEND = f"{CI_LEGEND} of the model. A difference is model minus comparator, paired on their common predictions."
ABLATION_LEGEND = f"{CI_LEGEND} than the first row's, by the CI of the paired difference."


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 2
    note: str = ""


def format_with_verdict(estimate: Mapping[str, Any], difference: Mapping[str, Any]) -> str:
    return format_estimate(estimate) + VERDICT_MARKERS.get(difference["verdict"], "")


def build_metric_table(results: Results) -> Table:
    rows = []
    for task in results.tasks:
        result = results.metrics[task.name]
        captions = iter([task.name, f"{result['rows']:,} predictions"])
        for title, metric in get_primary_metrics(task).items():
            estimate = format_estimate({"value": result[metric], "interval": result["intervals"][metric]})
            rows.append([next(captions, ""), title, estimate])
    return Table(["Task", "Metric", "Estimate (95% CI)"], rows)


def build_comparison_table(task: Task, result: Metrics) -> Table:
    rows = []
    for name, comparison in result.get("comparisons", {}).items():
        captions = iter([BASELINE_TITLES.get(name, name), f"{comparison['samples']:,} predictions"])
        for title, metric in get_primary_metrics(task).items():
            if difference := comparison["difference"].get(metric):
                values = [format_metric(comparison[side][metric]["value"]) for side in ("ours", "theirs")]
                rows.append([next(captions, ""), title, *values, format_with_verdict(difference, difference)])
    return Table([f"{task.name}, against", "Metric", "Model", "Comparator", "Difference"], rows)


def build_site_table(task: Task, result: Metrics) -> Table:
    sites = result["subgroups"].get("site", {"groups": {}, "withheld": 0})
    if len(sites["groups"]) + sites["withheld"] < 2:
        return Table([], [])
    metrics = dict(list(get_primary_metrics(task).items())[:2])
    largest_sites = sorted(sites["groups"].items(), key=lambda site: -site[1]["patients"])[:MAX_DISPLAYED_SITES]
    rows = [
        [name, f"{site['patients']:,}", *(format_estimate(site[metric]) for metric in metrics.values())]
        for name, site in largest_sites
    ]
    omitted = {"suppressed as too small": sites["withheld"], "only in metrics.json": len(sites["groups"]) - len(rows)}
    note = " ".join(f"Sites of {task.name} {reason}: {count:,}." for reason, count in omitted.items() if count)
    return Table([f"{task.name}, by site", "Patients", *metrics], rows, 1, note)


def build_result_tables(results: Results) -> Iterator[Table]:
    yield build_metric_table(results)
    for task in results.tasks:
        yield build_comparison_table(task, results.metrics[task.name])
        yield build_site_table(task, results.metrics[task.name])


def print_tables(tables: list[Table]) -> None:
    for table in tables:
        if table.rows:
            print_table(table.header, table.rows, table.text_columns)
        if table.note:
            log_info(table.note)


def format_markdown_table(table: Table) -> str:
    """Return the table and its note as paragraphs. All text is escaped, since it includes names from the data."""
    header, *rows = (f"| {' | '.join(map(escape_markdown, cells))} |" for cells in (table.header, *table.rows))
    lines = [header, "|---" * len(table.header) + "|", *rows] if rows else []
    return "".join(f"{paragraph}\n\n" for paragraph in ("\n".join(lines), escape_markdown(table.note)) if paragraph)


def compare_rows(rows: Mapping[str, Mapping[str, Sequence[Replicates]]]) -> dict[str, dict[str, Any]]:
    """Compare each row with the first, mapping row → task → seeds to task → row → metric.

    Seeds are averaged within each bootstrap replicate.
    """
    table: dict[str, dict[str, Any]] = {}
    reference: dict[str, Replicates] = {}
    for title, tasks in rows.items():
        for task, seeds in tasks.items():
            mean = {metric: np.mean([seed[metric] for seed in seeds], axis=0) for metric in seeds[0]}
            paired_differences = compute_paired_differences(mean, reference.setdefault(task, mean))
            estimates = summarize_metrics(mean)
            for metric, estimate in estimates.items():
                estimate["seeds"] = [summarize_replicates(seed[metric])["value"] for seed in seeds]
                estimate["difference"] = paired_differences[metric]
            table.setdefault(task, {})[title] = estimates
    return table


def write_comparison(
    output_directory: Path, tasks: Sequence[Task], table: Mapping[str, Mapping[str, Any]], notes: Sequence[str]
) -> None:
    markdown = ""
    for task in tasks:
        metrics = get_primary_metrics(task)
        rows = []
        for title, estimates in table[task.name].items():
            cells = (format_with_verdict(estimates[key], estimates[key]["difference"]) for key in metrics.values())
            rows.append([title, *cells])
        markdown += format_markdown_table(Table([task.title, *metrics], rows))
    write_json(output_directory / "results.json", {"notes": notes, **table})
    with write_file_atomically(output_directory / "results.md", private=False) as temporary:
        temporary.write_text(markdown + "\n".join([ABLATION_LEGEND, *map(escape_markdown, notes), ""]), "utf-8")

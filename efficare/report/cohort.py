"""The cohort report on a model and a dataset: one HTML file without patient-level data."""

import datetime
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from efficare.artifacts import tracking
from efficare.artifacts.mlflow_registry import RegisteredVersion
from efficare.artifacts.training_cohort import TrainingCohort, format_overlap_message
from efficare.artifacts.version_tags import get_data_name
from efficare.data.dataset import SPLITS, compute_death_rate
from efficare.data.privacy import is_reportable
from efficare.evaluation.audit import run_audit
from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.config import ReportConfig
from efficare.evaluation.decisions import compute_confusion_per_100
from efficare.evaluation.evaluate import Evaluation
from efficare.evaluation.held_out import load_training_cohorts, select_held_out
from efficare.evaluation.subgroups import get_suppression_reason
from efficare.inference.context import InferenceContext
from efficare.report import figures, summary
from efficare.report.diagnostics import build_diagnostics, compute_top_features
from efficare.report.html import write_page
from efficare.report.summary import METRIC_INFO, get_metric_titles
from efficare.tasks.base import Task
from efficare.tasks.registry import format_sample_summary
from efficare.tasks.types import Binary
from efficare.utils.console import log_info, track_progress
from efficare.utils.errors import InputError, require

MAX_AUDITED_STAYS = 400


def write_report(config: ReportConfig) -> None:
    context = InferenceContext.open(config, config.split)
    task_names = [task.name for task in context.bundle.tasks]
    for name in config.baselines or ():
        require(name in task_names, f"the model has no task {name}; pass --baselines from {', '.join(task_names)}")
    training_cohort = load_training_cohorts(context, config)
    context = select_held_out(context, training_cohort)
    version = RegisteredVersion.from_bundle(context.bundle, config.tracking_uri)
    content: dict[str, Any] = {}
    with track_progress("Writing the report", 5) as advance:
        for section_count, section in enumerate(build_sections(context, config, training_cohort, version), 1):
            content |= section
            advance(section_count)
    write_page(config.out, "report.html", private=False, **content)
    for note in context.notes:
        log_info(note)
    if not content["audit"]["passed"]:
        log_info("The audit failed; see the top of the report.")
    try:
        artifact_uri = tracking.log_file(context.bundle.run_id, config.out, config.tracking_uri)
        if version:
            version.set_tags({"report": artifact_uri})
    except InputError as error:
        log_info(f"The report was not logged with the model's run. {error}")
    log_info(f"The report is at {config.out}")


def build_sections(
    context: InferenceContext, config: ReportConfig, training_cohort: TrainingCohort, version: RegisteredVersion | None
) -> Iterator[dict[str, Any]]:
    """Yield the template context in five parts, one for each step of the progress bar."""
    evaluation = Evaluation(context, config.snooze_hours)
    metadata = evaluation.build_metadata()
    if version:
        evaluation.record_metrics(version)
    yield {"metadata": metadata, "version": version, **build_overview(evaluation)}
    yield {"task_sections": {task.name: build_task_section(evaluation, task, config) for task in evaluation.tasks}}
    audit = run_audit(context, MAX_AUDITED_STAYS, training_cohort, config.allow, version, config.tracking_uri)
    yield {
        "audit": audit,
        "overlap_message": format_overlap_message(audit["held_out_patients_trained_on"]),
        "limitations": list(summary.list_limitations(evaluation, metadata, audit)),
    }
    context.bundle.network.cpu().backend = None  # attribution requires the CPU kernels
    yield {"top_features": compute_top_features(context, evaluation.tasks[0])}
    yield build_diagnostics(context)


def build_overview(evaluation: Evaluation) -> dict[str, Any]:
    """Return the template context that describes the model and the dataset."""
    context = evaluation.context
    bundle = context.bundle
    dataset = context.dataset
    demographic_means = {}
    for name, column in {"age": context.stays.age, "female": context.stays.female}.items():
        rows = np.flatnonzero(~np.isnan(column))
        if is_reportable(evaluation.bootstrap.count_patients(rows)):
            demographic_means[name] = column[rows].mean()
    return {
        "date": datetime.date.today().isoformat(),
        "release": importlib.metadata.version("efficare"),
        "bundle": bundle,
        "dataset": dataset,
        "tasks": evaluation.tasks,
        "results": evaluation.metrics,
        "training_data_name": get_data_name(bundle.provenance.data.format, bundle.provenance.data.synthetic),
        "evaluation_data_name": get_data_name(dataset.manifest.input.format, dataset.manifest.synthetic),
        "patient_count": pc.count_distinct(context.table["patient_id"]).as_py(),
        "parameter_count": sum(parameter.numel() for parameter in bundle.network.parameters()),
        "demographic_means": demographic_means,
        "death_rates": {split: compute_death_rate(dataset.get_stays(split)) for split in SPLITS},
        "baseline_titles": BASELINE_TITLES,
        "metric_info": METRIC_INFO,
        "verdict_phrases": summary.VERDICT_PHRASES,
    }


def build_task_section(evaluation: Evaluation, task: Task, config: ReportConfig) -> dict[str, Any]:
    has_baselines = task is evaluation.tasks[0] if config.baselines is None else task.name in config.baselines
    note = "" if has_baselines else "The model was not compared with the baselines."
    try:
        if has_baselines:
            evaluation.compare_learners(list(BASELINE_TITLES), [task])
    except InputError:
        note = "No baselines were fitted, for lack of training or validation data."
    predictions = evaluation.predictions[task.name]
    titles = get_metric_titles(task)
    section = {
        "heading": summary.describe_task(task),
        "performance": f"{summary.describe_performance(evaluation, task)} {note}",
        "metric_titles": titles,
        "chance_levels": dict.fromkeys(titles),
        "sample_summaries": {split: format_sample_summary(task, evaluation.context.dataset, split) for split in SPLITS},
    }
    if is_reportable(evaluation.bootstrap.count_patients(predictions.stay_index)):
        section["chance_levels"] = {metric: METRIC_INFO[metric].chance_level(predictions.label) for metric in titles}
    result = evaluation.metrics[task.name]
    if not isinstance(task.kind, Binary) or result["auroc"] is None:
        return section
    baselines = evaluation.baseline_predictions[task.name]
    models = {"This model": predictions} | {BASELINE_TITLES[name]: baselines[name] for name in baselines}
    section["curves"] = {
        "ROC curve": figures.plot_roc(models),
        "Precision–recall curve": figures.plot_precision_recall(models),
        "Calibration plot": figures.plot_calibration(result["calibration"]),
    }
    if reason := get_suppression_reason(task, predictions, evaluation.bootstrap):
        return section | {"suppression_reason": reason}
    threshold = config.threshold or compute_default_threshold(evaluation.context, task)
    return section | {
        "threshold": threshold,
        "decision_curve": figures.plot_decision_curve(models, threshold),
        "confusion_per_100": compute_confusion_per_100(predictions, threshold),
    }


def compute_default_threshold(context: InferenceContext, task: Task) -> float:
    """Return twice the outcome's training rate, at most 0.5, so that it is independent of the evaluated stays."""
    label = task.get_samples(context.dataset.get_stay_arrays("train")).label
    return min(0.5, float(f"{2 * label.mean():.2g}")) if label.any() else 0.5

"""Evaluates a model on a split, and writes the benchmark's prediction files."""

from functools import partial
from typing import Any

import numpy as np

from efficare.artifacts.bundle import load_bundle
from efficare.artifacts.calibration import RawOutputs
from efficare.artifacts.mlflow_registry import RegisteredVersion
from efficare.data.privacy import is_reportable
from efficare.distributed import SINGLE_PROCESS, ProcessGroup
from efficare.evaluation import subgroups
from efficare.evaluation.baselines.fit import BASELINE_TITLES, Baselines
from efficare.evaluation.comparators import resolve_comparators
from efficare.evaluation.config import EvaluateConfig
from efficare.evaluation.decisions import compute_alert_burden
from efficare.evaluation.drift import DriftCounts, detect_drift
from efficare.evaluation.held_out import load_training_cohorts, select_held_out
from efficare.evaluation.predictions import build_predictions, predict_samples
from efficare.evaluation.primary_metrics import format_estimate, format_metric, get_primary_metrics
from efficare.evaluation.result_tables import LEGEND, build_result_tables, print_tables
from efficare.evaluation.results import Results
from efficare.inference.context import InferenceContext
from efficare.inference.unknown_items import UnknownEventCounter, require_known_events
from efficare.tasks.base import Task, add_hourly_variants
from efficare.tasks.metrics import Metrics
from efficare.utils.console import log_info, print_table
from efficare.utils.errors import require

MAX_DISPLAYED_DRIFT_ROWS = 5


def compute_outputs_and_counts(
    context: InferenceContext, tasks: list[Task], process_group: ProcessGroup
) -> tuple[dict[str, RawOutputs], DriftCounts, float]:
    """Run distributed inference. The main process receives all outputs, drift counts and the unknown fraction."""
    drift_counts = DriftCounts(context)
    unknown_events = UnknownEventCounter(context)
    observers = [drift_counts.add, unknown_events.add]
    raw_outputs = context.compute_raw_outputs(add_hourly_variants(tasks), observers, process_group)
    drift_counts.counts = np.sum(list(process_group.gather_to_main_process([drift_counts.counts])), axis=0)
    return raw_outputs, drift_counts, unknown_events.compute_fraction(process_group)


class Evaluation(Results):
    def __init__(
        self, context: InferenceContext, snooze_hours: int, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.context = context
        self.snooze_hours = snooze_hours
        tasks = context.get_labelled_tasks()
        hint = "define them with `efficare task`, or use `efficare predict`"
        require(tasks, f"{context.dataset.path} has labels for none of the model's tasks; {hint}")
        outputs, self.drift_counts, self.unknown_fraction = compute_outputs_and_counts(context, tasks, process_group)
        require_known_events(context, self.unknown_fraction)
        super().__init__(context.table, tasks, build_predictions(context, add_hourly_variants(tasks), outputs))

    def compute_metrics(self, task: Task) -> Metrics:
        result = super().compute_metrics(task)
        calibration = self.context.bundle.calibration
        if task.has_utility:
            result["utility_threshold"] = calibration.utility_thresholds.get(task.name)
        if task.outcome:
            compute_burden = partial(compute_alert_burden, task, self.predictions[task.name], self.context.stays)
            result["alerts"] = [
                compute_burden(threshold, self.snooze_hours, self.bootstrap.count_patients)
                for threshold in calibration.alert_thresholds.get(task.name, [])
            ]
        if task.timing != "end":
            hourly_predictions = self.predictions[(task.get_hourly_variant() or task).name]
            result |= subgroups.compute_metrics_by_hour(task, hourly_predictions, self.bootstrap)
        return result

    def compare_model(self, other_context: InferenceContext) -> None:
        shared_tasks = [task for task in other_context.get_labelled_tasks() if task.name in self.metrics]
        require(shared_tasks, f"{other_context.model} shares no task with {self.context.model}; pass another --against")
        unknown_events = UnknownEventCounter(other_context)
        predictions = predict_samples(other_context, shared_tasks, [unknown_events.add])
        require_known_events(other_context, unknown_events.compute_fraction())
        for task in shared_tasks:
            self.record_comparison(task, other_context.model, predictions[task.name], self.replicates[task.name])

    def compare_learners(self, learners: list[str], tasks: list[Task]) -> None:
        for task in tasks if learners else ():
            baselines = Baselines(self.context.dataset, task, self.context.bundle.excluded_items)
            for learner in learners:
                log_info(f"Fitting {BASELINE_TITLES[learner].lower()} to {task.name}")
                self.compare_baseline(task, learner, baselines.predict(learner, self.context.stays))

    def record_metrics(self, version: RegisteredVersion) -> None:
        """Record test metrics in the registry. On a non-training dataset, their keys include its fingerprint."""
        context = self.context
        is_training_dataset = context.dataset.fingerprint == context.bundle.dataset_fingerprints[0]
        split = "test" if is_training_dataset else f"test-{context.dataset.fingerprint}"
        tags = {}
        metrics: dict[str, float] = {}
        for task in self.tasks if context.split == "test" else ():
            result = self.metrics[task.name]
            if not is_reportable(self.bootstrap.count_patients(self.predictions[task.name].stay_index)):
                continue
            for metric in get_primary_metrics(task).values():
                name = f"{task.name}/{metric}"
                interval = result["intervals"][metric]
                tags[f"{split}.{name}"] = format_estimate({"value": result[metric], "interval": interval})
                values = zip(("", "/low", "/high"), [result[metric], *(interval or ())], strict=False)
                metrics |= {f"{split}/{name}{suffix}": value for suffix, value in values if value is not None}
        version.set_tags(tags, metrics)

    def build_metadata(self) -> dict[str, Any]:
        context = self.context
        return {
            "model": context.model,
            "dataset": context.dataset.fingerprint,
            "split": context.split,
            "stays": len(context.stays),
            "synthetic": context.dataset.manifest.synthetic,
            "unknown_event_share": self.unknown_fraction,
            "caveats": context.list_caveats(self.unknown_fraction),
            "shifts": detect_drift(context, self.drift_counts),
        }


def evaluate_model(config: EvaluateConfig, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
    context = InferenceContext.open(config, config.split, process_group)
    if not process_group.is_main_process:
        # The main process selects the held-out stays, since the training patient list may exist only on its host.
        context = context.select_rows(context.get_stay_indices(process_group.all_gather_object(None)[0]))
        compute_outputs_and_counts(context, context.get_labelled_tasks(), process_group)
        return
    comparators = resolve_comparators(config.against, context.dataset, config.dialect, config)
    other_models = [(model, load_bundle(model, config.tracking_uri)) for model in comparators.models]
    context = select_held_out(context, load_training_cohorts(context, config, *other_models))
    process_group.all_gather_object(context.stays.stay)
    evaluation = Evaluation(context, config.snooze_hours, process_group)
    metadata = evaluation.build_metadata()
    for other_model in other_models:
        evaluation.compare_model(context.for_model(*other_model))
    for score in comparators.scores:
        evaluation.compare_score(score)
    evaluation.compare_learners(comparators.learners, evaluation.tasks)
    if config.against:
        metadata["against"] = ", ".join(config.against)
    evaluation.write(config.out, metadata)
    print_tables(list(build_result_tables(evaluation)))
    if config.against:
        log_info(LEGEND)
    for task in evaluation.tasks:
        print_alerts(task, evaluation.metrics[task.name].get("alerts", []))
    print_drift(metadata["shifts"])
    context.log_caveats(evaluation.unknown_fraction)
    if config.split == "test" and (version := RegisteredVersion.from_bundle(context.bundle, config.tracking_uri)):
        evaluation.record_metrics(version)
    log_info(f"Wrote {config.out / 'metrics.json'} and {config.out / 'predictions'}")


def print_alerts(task: Task, alerts: list[Metrics]) -> None:
    columns = {
        "Threshold": "threshold",
        "Alerts per 100 patient-days": "alerts_per_100_patient_days",
        "PPV": "precision",
        "Sensitivity": f"{task.outcome}s_warned",
        "Median lead (hours)": "median_lead_hours",
    }
    if alerts:
        log_info(f"Alerts: {task.title}")
        print_table(list(columns), [[format_metric(row[name]) for name in columns.values()] for row in alerts], 0)


def print_drift(features: list[dict[str, Any]]) -> None:
    if features:
        rows = [[row["feature"], row["shift"]] for row in features[:MAX_DISPLAYED_DRIFT_ROWS]]
        print_table(["Feature", "Drift from the training data"], rows, 2)
    if len(features) > MAX_DISPLAYED_DRIFT_ROWS:
        log_info(f"metrics.json lists all {len(features):,} features with drift.")

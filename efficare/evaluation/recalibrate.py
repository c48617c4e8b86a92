"""Recalibrates a model's predictions and alert thresholds on local data, without changing how it ranks patients."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from efficare.artifacts import mlflow_registry, tracking
from efficare.artifacts.bundle import BUNDLE_FORMAT, Bundle
from efficare.artifacts.calibration import RawOutputs, fit_calibration
from efficare.artifacts.provenance import CalibrationData
from efficare.artifacts.training_cohort import TRAINING_PATIENTS_FILE
from efficare.data.dataset import encode_patient_ids
from efficare.evaluation.config import CalibrateConfig
from efficare.evaluation.held_out import load_training_cohorts, select_held_out
from efficare.inference.context import InferenceContext
from efficare.inference.unknown_items import UnknownEventCounter, require_known_events
from efficare.tasks.base import Task
from efficare.tasks.registry import has_samples
from efficare.tasks.types import Multiclass, Multilabel
from efficare.tasks.types.base import MIN_CALIBRATION_PATIENTS
from efficare.utils.console import log_info, print_table
from efficare.utils.errors import require
from efficare.utils.schemas import serialize


def recalibrate_model(config: CalibrateConfig) -> None:
    context = InferenceContext.open(config, config.split)
    training_cohort = load_training_cohorts(context, config)
    context = select_held_out(context, training_cohort)
    BUNDLE_FORMAT.check_replaceable(config.out)
    bundle = context.bundle
    split_description = f"the {config.split} split of {config.dataset}"
    labelled_tasks = context.get_labelled_tasks()
    tasks = [task for task in labelled_tasks if task.kind.is_calibrated and has_samples(task, context.stays)]
    require(tasks, f"{split_description} has no labels to calibrate the model on")
    unknown_events = UnknownEventCounter(context)
    raw_outputs = context.compute_raw_outputs(bundle.network.config.get_calibration_tasks(tasks), [unknown_events.add])
    unknown_fraction = unknown_events.compute_fraction()
    require_known_events(context, unknown_fraction)
    patients = encode_patient_ids(context.table)
    calibration, unfitted = fit_calibration(
        tasks, bundle.heads, raw_outputs, bundle.calibration, context.stays, patients
    )
    # A multilabel task nearly always has some common labels, so it counts here only if there is no other task.
    required_tasks = [task for task in tasks if not isinstance(task.kind, Multilabel)] or tasks
    require(
        any(unfitted.get(task.name, 0) < len(task.columns) for task in required_tasks),
        f"{split_description} has too few patients to calibrate on: it needs {MIN_CALIBRATION_PATIENTS} with the "
        f"outcome and {MIN_CALIBRATION_PATIENTS} without; pass a larger --split, or build from more patients",
    )

    metadata = CalibrationData(context.dataset.fingerprint, config.split, len(context.stays))
    run_id = tracking.start_run(config.tracking_uri, "calibrate", serialize(metadata), run_directory=config.out.parent)
    uncalibrated = dict(bundle.provenance.training.uncalibrated)
    for task in tasks:
        uncalibrated[task.name] = min(uncalibrated.get(task.name, 0), unfitted.get(task.name, 0))
    uncalibrated = {name: count for name, count in uncalibrated.items() if count}
    training = structs.replace(
        bundle.provenance.training, run_id=run_id, calibrated_on=metadata, uncalibrated=uncalibrated
    )
    rules = replace(bundle.rules, timezone=context.dataset.rules.timezone)  # the deployment site's time zone
    provenance = structs.replace(bundle.provenance, training=training)
    calibrated_bundle = replace(bundle, calibration=calibration, rules=rules, provenance=provenance)
    if len(training_cohort.patients):
        training_cohort.save(config.out.resolve().with_name(f"{config.out.resolve().name}-{TRAINING_PATIENTS_FILE}"))
    calibrated_bundle.save(config.out)

    print_mean_predictions(tasks, raw_outputs, bundle, calibrated_bundle)
    for name, count in unfitted.items():
        log_info(f"{name}: {count} of its columns were not recalibrated: too few patients with or without the outcome.")
    context.for_model(context.model, calibrated_bundle).log_caveats(unknown_fraction)
    version = mlflow_registry.register_bundle(config.out, calibrated_bundle, config.tracking_uri)
    log_info(f"Saved {config.out}, and registered it as models:/{tracking.MODEL_NAME}/{version}")


def print_mean_predictions(
    tasks: list[Task], raw_outputs: Mapping[str, RawOutputs], before: Bundle, after: Bundle
) -> None:
    rows = []
    for task in tasks:
        _, _, label, outputs = raw_outputs[task.name]
        tables = [task.kind.to_output_columns(bundle.compute_predictions(task, outputs)) for bundle in (before, after)]
        tables.append(task.kind.to_label_matrix(label))
        # The mean over all classes is constant, so each class gets a separate row.
        columns = enumerate(task.columns) if isinstance(task.kind, Multiclass) else [(slice(None), task.title)]
        format_spec = ".1%" if task.kind.predicts_probabilities else ".3g"
        for column, title in columns:
            rows.append([title, *(format(table[:, column].mean(), format_spec) for table in tables)])
    print_table(["Task", "Mean predicted, before", "Mean predicted, after", "Observed"], rows)

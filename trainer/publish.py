"""Publishes a run from the main process: its metrics to MLflow, and its calibrated model to a bundle and the registry.

No patient data is logged.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from efficare.artifacts import mlflow_registry, tracking
from efficare.artifacts.bundle import Bundle
from efficare.artifacts.calibration import Calibration, RawOutputs, fit_calibration, format_uncalibrated_warning
from efficare.artifacts.provenance import Hyperparameters, Provenance, TrainingSummary
from efficare.artifacts.tracking import MODEL_NAME, connect_to_mlflow
from efficare.artifacts.training_cohort import TRAINING_PATIENTS_FILE, TrainingCohort
from efficare.artifacts.version_tags import LEAK_RESOLUTION_HINT, format_truncated_list, get_data_name
from efficare.distributed import ProcessGroup
from efficare.evaluation.leakage.detection import get_items_with_status
from efficare.tasks.base import TaskSpec
from efficare.utils.config import DEFAULT_RUN
from efficare.utils.console import log_info
from efficare.utils.errors import InputError
from efficare.utils.schemas import serialize
from trainer.checkpoint import MODEL_DIRECTORY, get_hyperparameters
from trainer.data import TrainingData
from trainer.trainer import Trainer


@dataclass
class Tracker:
    uri: str | None
    run_id: str
    is_reachable: bool = True

    def log_history(self, history: list[dict[str, Any]]) -> None:
        """Log the epochs that the store does not have yet."""
        with connect_to_mlflow(self.uri) as mlflow:
            logged = {loss.step for loss in mlflow.MlflowClient().get_metric_history(self.run_id, "loss")}
            for record in (record for record in history if record["epoch"] not in logged):
                # MLflow displays a metric's last value, so the `val/` names are reserved for the best epoch.
                metrics = {name.replace("val/", "epochs/val/", 1): value for name, value in record.items()}
                metrics = {name: value for name, value in metrics.items() if name != "epoch" and value is not None}
                mlflow.log_metrics(metrics, step=record["epoch"], run_id=self.run_id)

    def log_best_epoch(self, training: TrainingSummary) -> None:
        """Log the validation metrics in the `training` section of a bundle's provenance."""
        metrics = {f"val/{name}": value for name, value in training.validation.items()}
        with connect_to_mlflow(self.uri) as mlflow:
            mlflow.log_metrics(metrics | {"kept_epoch": training.best_epoch}, training.epochs, run_id=self.run_id)

    def try_log_history(self, history: list[dict[str, Any]]) -> None:
        """Log the history unless an attempt has failed before, since every retry would block training."""
        try:
            if self.is_reachable:
                self.log_history(history)
        except InputError as error:
            self.is_reachable = False
            log_info(f"Training continues, and the remaining epochs will be logged when it ends. {error}")

    def has_run(self) -> bool:
        """Return whether the store has the run. An unreachable store is assumed to have it."""
        with suppress(InputError), connect_to_mlflow(self.uri) as mlflow:
            try:
                return mlflow.MlflowClient().get_run(self.run_id).info.lifecycle_stage == "active"
            except mlflow.MlflowException as error:
                return error.error_code != "RESOURCE_DOES_NOT_EXIST"
        return True

    def end_run(self, status: str) -> None:
        with suppress(InputError), connect_to_mlflow(self.uri) as mlflow:
            mlflow.MlflowClient().set_terminated(self.run_id, status)


def start_mlflow_run(data: TrainingData, group: ProcessGroup, parent_run_id: str | None) -> str:
    config, provenance = data.config, data.get_provenance()
    parameters = {
        **get_hyperparameters(config),
        **{"tasks": data.task_names, "batch_size": data.batch_size, "allow": config.allow},
        **{f"data.{name}": value for name, value in serialize(provenance).items()},
        **{"epochs": config.epochs, "patience": config.patience, "tokens": len(data.vocabulary)},
        **{"ranks": group.size, "launcher": group.launcher},
        **({"from": data.pretrained.name} if data.pretrained else {}),
    }
    name = config.run.resolve().name
    if name == DEFAULT_RUN.name:
        data_name = get_data_name(provenance.format, provenance.synthetic)
        name = f"{', '.join(data.task_names)} on {data_name}, {time.strftime('%Y-%m-%d %H:%M')}"
    return tracking.start_run(config.tracking_uri, name, parameters, parent_run_id, config.run)


def build_bundle(trainer: Trainer, data: TrainingData, validation_outputs: Mapping[str, RawOutputs]) -> Bundle:
    state, heads = trainer.state, trainer.network.config.heads
    dataset, stays = data.dataset, data.dataset.get_stay_arrays("all")
    initial = Calibration.from_class_weights(heads, trainer.loss.positive_weight.cpu().numpy())
    prior_stays = data.training_stays if data.recipe.shrink_to_training_rates else None
    calibration, uncalibrated = fit_calibration(
        data.tasks, heads, validation_outputs, initial, stays, dataset.patient_indices, prior_stays
    )
    scores = trainer.validator.sum_scores(trainer.validator.compute_task_scores(validation_outputs))
    training = TrainingSummary(
        epochs=len(state.history),
        best_epoch=state.best_epoch,
        run_id=trainer.checkpointer.run_spec.run_id,
        uncalibrated=uncalibrated,
        validation={name: score for name, score in scores.items() if score is not None},
        findings=list(data.findings),
        parent=data.pretrained.get_provenance() if data.pretrained else None,
    )
    provenance = Provenance(Hyperparameters(**get_hyperparameters(data.config)), data.get_provenance(), training)
    # Ids outside the vocabulary are dropped, since one may be derived from a single patient's text.
    date_only = np.intersect1d(np.array(dataset.rules.date_only_items, np.int64), data.vocabulary.items)
    rules = replace(dataset.rules, date_only_items=tuple(date_only.tolist()))
    tasks: list[TaskSpec] = [heads.get_task(task.name) for task in data.tasks]
    return Bundle(trainer.network, data.vocabulary, tasks, calibration, provenance, rules)


def publish_model(
    trainer: Trainer, data: TrainingData, outputs: Mapping[str, RawOutputs], tracker: Tracker, should_register: bool
) -> None:
    bundle = build_bundle(trainer, data, outputs)
    directory, training = trainer.checkpointer.directory, bundle.provenance.training
    cohort = TrainingCohort.from_dataset(data.dataset)
    with directory.write_entry(TRAINING_PATIENTS_FILE) as path:
        (cohort.union(data.pretrained.training_cohort) if data.pretrained else cohort).save(path)
    with directory.write_entry(MODEL_DIRECTORY) as path:
        bundle.save(path)
    if training.uncalibrated:
        log_info(format_uncalibrated_warning(bundle.tasks, training.uncalibrated))
    log_info(f"Saved the model of epoch {training.best_epoch} to {path}")
    if not should_register:
        with suppress(InputError):
            tracker.log_best_epoch(training)
        tracker.end_run("FINISHED")
        return
    try:
        tracker.log_history(trainer.state.history)
        tracker.log_best_epoch(training)
        version = mlflow_registry.register_bundle(path, bundle, tracker.uri)
    except InputError as error:
        raise InputError(f"{path} is saved, and --resume will register it. {error}") from None
    log_info(f"Registered it as models:/{MODEL_NAME}/{version}")
    if unresolved := get_items_with_status("unsettled", data.findings):
        names = format_truncated_list(unresolved)
        log_info(f"The model uses possible leaks, so `efficare promote` will reject it: {names}")
        log_info(f"To resolve each, {LEAK_RESOLUTION_HINT}.")

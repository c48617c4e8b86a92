"""`efficare train`: starts or resumes a run, builds its Trainer and publishes the model. Every rank runs this code."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from efficare.artifacts import tracking
from efficare.artifacts.bundle import BUNDLE_FORMAT
from efficare.data.dataset import Dataset
from efficare.data.events import MAX_STAY_HOURS
from efficare.data.reading import build_probe_batch
from efficare.data.stays import Stays
from efficare.data.store import Allocator
from efficare.distributed import ProcessGroup
from efficare.evaluation.audit import detect_leakage_with_previous, load_findings
from efficare.evaluation.leakage.detection import INHERITED, print_findings
from efficare.evaluation.primary_metrics import format_metric
from efficare.models.devices import require_backend, select_backend, select_device
from efficare.models.recipe import MAX_TRAINING_HOURS, TRAINING_SAMPLING
from efficare.models.registry import deserialize_model_config
from efficare.utils.console import log_info
from efficare.utils.outputs import lock_path
from trainer import migrations
from trainer.checkpoint import (
    MODEL_DIRECTORY,
    PRETRAINED_MODEL_KEY,
    Checkpoint,
    Checkpointer,
    RunDirectory,
    RunSpec,
    TrainingState,
    get_hyperparameters,
)
from trainer.config import TrainConfig
from trainer.data import TrainingData, load_training_data
from trainer.dataloader import DataLoader
from trainer.embeddings import retrofit_vectors
from trainer.launchers import init_process_group
from trainer.optim import MultitaskLoss, Optimizer
from trainer.publish import Tracker, publish_model, start_mlflow_run
from trainer.rank_events import RankEvents, assign_ranks, read_event_store
from trainer.trainer import Trainer
from trainer.validator import Validator, get_sampled_stays

MAX_DEFAULT_THREADS = 4
RETROFIT_CANDIDATE_COUNT = 3
RETROFIT_TRIAL_EPOCHS = 2


def run_training(config: TrainConfig, parent_run_id: str | None = None) -> None:
    """Train a model. With `parent_run_id`, the run is nested in an experiment and its model is not registered."""
    group = init_process_group()
    group.set_device(select_device(config.device, group.local_rank))
    require_backend(config.backend, group.device)
    directory = RunDirectory(config.run)
    with ExitStack() as cleanup:
        dataset = Dataset(group.run_on_main_process(lambda: str(Dataset(config.dataset).path)))
        if group.is_main_process:
            cleanup.enter_context(lock_path(directory.checkpoint_path))
        data = None

        def open_run_for_broadcast() -> list[dict[str, Any]]:
            nonlocal data
            data, run_spec, state = open_run(config, dataset, directory, group, parent_run_id)
            return [vars(run_spec), vars(state)]

        # The main process opens the run first, so that errors are reported once and no other rank reads `directory`.
        spec_values, state_values = group.run_on_main_process(open_run_for_broadcast)
        run_spec, state = RunSpec(**spec_values), TrainingState(**state_values)
        data = data or load_training_data(dataset, config, run_spec.task_names, run_spec.refits_bins)
        tracker = Tracker(config.tracking_uri, run_spec.run_id)
        if group.is_main_process:
            cleanup.push(lambda failure, *_: tracker.end_run("FAILED") if failure else None)

        torch.set_num_threads(1)
        create_trainer = partial(build_trainer, data, load_events(data, group), directory, tracker, group, state)
        if config.embeddings == "retrofit" and not state.history:
            run_spec = select_retrofit_candidate(run_spec, create_trainer, group, config.seed)
        trainer = create_trainer(run_spec)
        trainer.fit()

        outputs = trainer.validator.compute_all_outputs()
        group.run_on_main_process(lambda: publish_model(trainer, data, outputs, tracker, not parent_run_id))
    group.close()


def open_run(
    config: TrainConfig, dataset: Dataset, directory: RunDirectory, group: ProcessGroup, parent_run_id: str | None
) -> tuple[TrainingData, RunSpec, TrainingState]:
    """Resume from the checkpoint in `directory`, or initialize a new run."""
    path = directory.checkpoint_path
    checkpoint = Checkpoint.load(path) if config.resume and path.exists() else None
    # A resumed run ignores tasks that were defined after it started.
    stored_task_names = (checkpoint.tasks or migrations.recover_task_names(dataset)) if checkpoint else []
    refits_bins = checkpoint.refits_bins if checkpoint else not dataset.manifest.has_private_bins
    data = add_leakage_findings(load_training_data(dataset, config, config.tasks or stored_task_names, refits_bins))
    BUNDLE_FORMAT.check_replaceable(directory.path / MODEL_DIRECTORY)
    resume_config = {
        "dataset": dataset.fingerprint,
        **get_hyperparameters(config),
        **{f"definition of {task.name}": task.fingerprint for task in data.tasks if task.fingerprint},
        PRETRAINED_MODEL_KEY: data.pretrained and data.pretrained.bundle.fingerprint,
    }
    if data.pretrained and not data.pretrained.training_cohort.is_complete:
        log_info(f"Whether {data.pretrained.name} was trained on patients who are held out here is unknown.")

    if checkpoint:
        checkpoint.require_resumable(resume_config, path)
        log_info(f"Resuming after epoch {len(checkpoint.history)}")
        directory.write_history(checkpoint.history)
        if not Tracker(config.tracking_uri, checkpoint.run_id).has_run():
            checkpoint.run_id = start_mlflow_run(data, group, parent_run_id)
        checkpoint.tasks = data.task_names
        if not checkpoint.architecture:
            checkpoint.architecture = migrations.recover_architecture(config, dataset, data.vocabulary)
        checkpoint.tensors = migrations.upgrade_tensors(checkpoint.tensors)
        return data, *checkpoint.to_run()

    tracking.get_experiment_id(config.tracking_uri)  # Fail fast if the store is unreachable.
    model_config, vectors, state_dict = data.build_initial_model()
    run_id = start_mlflow_run(data, group, parent_run_id)
    run_spec = RunSpec(resume_config, run_id, data.task_names, model_config.to_dict(), refits_bins, vectors, state_dict)
    directory.archive_previous_run()
    return data, run_spec, TrainingState()


def add_leakage_findings(data: TrainingData) -> TrainingData:
    # A fine-tuned model retains what the pretrained model learned from a leak, regardless of the local data.
    inherited = load_findings(data.pretrained.bundle, data.config.tracking_uri) if data.pretrained else []
    inherited = [finding | {"rule": INHERITED} for finding in inherited]
    findings = detect_leakage_with_previous(data.dataset, data.tasks, data.vocabulary, data.config.allow, inherited)
    print_findings(findings)
    return replace(data, findings=findings)


class LoadedEvents(NamedTuple):
    training: RankEvents
    validation: RankEvents
    training_ranks: np.ndarray
    """The rank of each training stay."""


def load_events(data: TrainingData, group: ProcessGroup) -> LoadedEvents:
    thread_count = data.config.threads or min(MAX_DEFAULT_THREADS, group.cpu_count)
    allocator = Allocator(data.config.cache_gb * 1e9)

    def load_split(stays: Stays, max_hours: int) -> tuple[RankEvents, np.ndarray]:
        ranks = assign_ranks(stays, group.size, max_hours)
        rank_stays = stays.take(ranks == group.rank)
        store = read_event_store(data.dataset, data.vocabulary, rank_stays, max_hours, allocator, thread_count)
        return RankEvents(store, group.device, thread_count), ranks

    training, training_ranks = load_split(data.training_stays, MAX_TRAINING_HOURS)
    validation, _ = load_split(get_sampled_stays(data.dataset), MAX_STAY_HOURS)
    return LoadedEvents(training, validation, training_ranks)


def build_trainer(
    data: TrainingData,
    loaded_events: LoadedEvents,
    directory: RunDirectory,
    tracker: Tracker,
    group: ProcessGroup,
    state: TrainingState,
    run_spec: RunSpec,
) -> Trainer:
    """Return a trainer with a newly initialized network, which is identical on all ranks."""
    config, recipe, stays = data.config, data.recipe, data.training_stays
    torch.manual_seed(config.seed)
    model_config = deserialize_model_config(run_spec.architecture)
    network = model_config.build_model(run_spec.vectors, data.vocabulary)
    labels = [(task, task.get_samples(stays, TRAINING_SAMPLING).label) for task in data.tasks]
    network.init_output_bias(labels)
    network.load_state_dict(group.run_on_main_process(network.state_dict) | run_spec.initial_state_dict)
    optimizer = Optimizer(network, recipe, config.learning_rate, group)
    load_probe_batch = partial(build_probe_batch, data.dataset, data.vocabulary, stays)
    network.backend = select_backend(config.backend, network, load_probe_batch)

    heads, objectives = model_config.heads, model_config.get_objectives(data.tasks)
    positive_weight = np.ones(heads.training_width, np.float32)
    for task, label in labels if recipe.balance_classes else ():
        positive_weight[heads.get_columns(task)] = task.kind.compute_class_weights(label)
    events, validation_events, ranks = loaded_events
    return Trainer(
        network=network,
        loss=MultitaskLoss(network, objectives, recipe, torch.from_numpy(positive_weight).to(group.device)),
        dataloader=DataLoader(events, stays, ranks, objectives, heads, recipe, data.batch_size, config.seed, group),
        optimizer=optimizer,
        validator=Validator(data.dataset, validation_events, data.tasks, network, recipe.include_auroc_in_score, group),
        checkpointer=Checkpointer(directory, run_spec),
        log_history=tracker.try_log_history,
        process_group=group,
        max_epochs=config.epochs,
        patience=config.patience,
        state=state,
    )


def select_retrofit_candidate(
    run_spec: RunSpec, create_trainer: Callable[[RunSpec], Trainer], group: ProcessGroup, seed: int
) -> RunSpec:
    """Return `run_spec` with the retrofitted vectors that have the best validation score after a short trial."""

    def run_trial(candidate: RunSpec) -> float:
        trainer = create_trainer(candidate)
        for epoch in range(1, RETROFIT_TRIAL_EPOCHS + 1):
            trainer.train_epoch(epoch)
        score = trainer.validate_ema_weights()["score"]
        if group.is_main_process:
            log_info(f"Retrofit trial: validation score {format_metric(score)} after {RETROFIT_TRIAL_EPOCHS} epochs")
        return score or 0

    seeds = range(seed * RETROFIT_CANDIDATE_COUNT, (seed + 1) * RETROFIT_CANDIDATE_COUNT)
    candidates = group.run_on_main_process(lambda: list(map(partial(retrofit_vectors, run_spec.vectors), seeds)))
    return max((replace(run_spec, vectors=vectors) for vectors in candidates), key=run_trial)

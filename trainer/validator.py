"""Validation. As in the paper, the score that selects the best epoch is the sum of the tasks' primary metrics.

Adjacent hours have nearly equal predictions, so after each epoch a large split is scored on a fixed, weighted sample
of its hours. The selected model is scored on all hours. So is each epoch of a dataset with corrections, since an event
store cannot replay them.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from efficare.artifacts.calibration import RawOutputs
from efficare.data.collate import Batch
from efficare.data.dataset import Dataset
from efficare.data.privacy import suppress_small_cell
from efficare.data.reading import map_stays
from efficare.data.stays import Stays
from efficare.distributed import ProcessGroup
from efficare.inference.forward import concatenate_raw_outputs, score_samples
from efficare.models.base import Network
from efficare.models.heads import Target, find_targets
from efficare.models.recipe import MAX_HOUR_STRIDE
from efficare.tasks.base import Sampling, Task
from efficare.tasks.metrics import BootstrapMetrics, get_point_estimate
from efficare.tasks.types import Binary
from efficare.tasks.types.base import count_distinct
from efficare.utils.errors import require
from trainer.rank_events import RankEvents

MIN_SAMPLED_HOURS = 25_000
# All positives of a binary task are scored if they are rarer than this, since they determine the metrics' variance.
MAX_RARE_PREVALENCE = 0.1

type Scores = dict[str, float | None]


def get_sampled_stays(dataset: Dataset) -> Stays:
    """Return the stays whose events the validator needs in memory."""
    return dataset.get_stay_arrays("val").take(slice(0 if dataset.has_corrections else None))


class Validator:
    def __init__(
        self,
        dataset: Dataset,
        events: RankEvents,
        tasks: list[Task],
        network: Network,
        include_auroc: bool,
        process_group: ProcessGroup,
    ) -> None:
        self.dataset = dataset
        self.events = events
        self.tasks = tasks
        self.network = network
        self.include_auroc = include_auroc
        self.process_group = process_group
        stays, store = dataset.get_stay_arrays("val"), events.store
        max_stride = 1 if dataset.has_corrections else MAX_HOUR_STRIDE
        self.stride = int(np.clip(stays.bucket_counts.sum() // MIN_SAMPLED_HOURS, 1, max_stride))
        binary_labels = {task: task.get_samples(stays).label for task in tasks if isinstance(task.kind, Binary)}
        self.rare_tasks = {
            task for task, label in binary_labels.items() if label.sum() < MAX_RARE_PREVALENCE * len(label)
        }
        first_hours = Sampling(stride=self.stride).get_first_hours(store.stays)
        self.targets = []
        for task, samples, row in find_targets(tasks, store.stays, store.stay_offsets):
            is_strided = (samples.hour - first_hours[samples.stay_index]) % self.stride == 0
            is_scored = is_strided | ~self.get_subsampled_mask(task, samples.label)
            self.targets.append(Target(task, samples.take(is_scored), row[is_scored]))
        self.output_counts = network.config.heads.compute_output_counts(self.targets, store.stay_offsets[-1])

    def get_subsampled_mask(self, task: Task, label: np.ndarray) -> np.ndarray:
        """Return a mask of the samples of which only one in `stride` is scored."""
        mask = np.full(len(label), task.timing == "hourly")
        return mask & (label == 0) if task in self.rare_tasks else mask

    def compute_sampled_outputs(self) -> dict[str, RawOutputs]:
        """Return each task's raw outputs on this rank's sampled hours."""
        if self.dataset.has_corrections:
            return concatenate_raw_outputs(list(self.iterate_exact_outputs(self.tasks)))
        network, stays = self.network.eval(), self.events.store.stays
        heads = network.config.heads

        def run_forward(batch: Batch, output_counts: np.ndarray) -> Tensor:
            return network(batch, output_counts)[batch.get_selected_rows(output_counts)]

        parts = self.events.map_batches(run_forward, self.output_counts)
        outputs = np.concatenate([np.empty((0, heads.width), np.float32), *parts])
        scored_rows = np.flatnonzero(self.output_counts)
        return {
            task.name: RawOutputs(
                stays.stay[stay], hour, label, outputs[scored_rows.searchsorted(row), heads.get_columns(task)]
            )
            for task, (stay, hour, label), row in self.targets
        }

    def compute_sampled_scores(self) -> Scores:
        group = self.process_group
        rank_outputs = self.compute_sampled_outputs()
        is_finite = all(np.isfinite(raw.outputs).all() for raw in rank_outputs.values())
        require(all(group.all_gather_object(is_finite)), "the model's outputs are not finite; lower --learning-rate")
        # Tasks are assigned to ranks round-robin, so that no rank holds the samples of all tasks.
        shards = [[task.name for task in self.tasks[rank :: group.size]] for rank in range(group.size)]
        messages = [{name: rank_outputs[name] for name in names if name in rank_outputs} for names in shards]
        outputs = concatenate_raw_outputs(group.all_to_all_object(messages))
        return self.sum_scores(ChainMap(*group.all_gather_object(self.compute_task_scores(outputs, self.stride))))

    def iterate_exact_outputs(self, tasks: list[Task]) -> Iterator[dict[str, RawOutputs]]:
        """Yield the outputs at all hours of each of this rank's row groups, as `evaluate` computes them."""
        vocabulary, stays = self.events.store.vocabulary, self.dataset.get_stay_arrays("val")
        run_forward = partial(score_samples, self.network.eval(), vocabulary, tasks)
        return map_stays(self.dataset, vocabulary, stays, run_forward, self.process_group)

    def compute_all_outputs(self) -> dict[str, RawOutputs]:
        """Return the outputs that calibration needs. Only the main process receives them."""
        parts = self.iterate_exact_outputs(self.network.config.get_calibration_tasks(self.tasks))
        return concatenate_raw_outputs(list(self.process_group.gather_to_main_process(parts)))

    def sum_scores(self, task_scores: Mapping[str, Scores]) -> Scores:
        """Return the metrics of all tasks and their sum, `score`, which is None if no metric is defined."""
        scores = {key: value for task in self.tasks for key, value in task_scores.get(task.name, {}).items()}
        values = [value for value in scores.values() if value is not None]
        return {"score": sum(values) if values else None, **scores}

    def compute_task_scores(self, raw_outputs: Mapping[str, RawOutputs], stride: int = 1) -> dict[str, Scores]:
        """Return the metrics by task. They go to the history and MLflow, so those of too few patients are None."""
        task_scores = {}
        for task in (task for task in self.tasks if task.name in raw_outputs):
            stay, _, label, outputs = raw_outputs[task.name]
            stay_index = np.searchsorted(self.dataset.get_stay_arrays("all").stay, stay)
            patient_count = count_distinct(self.dataset.patient_indices[stay_index])
            calibration = task.kind.get_training_calibration(np.ones(task.kind.output_count))
            prediction = task.kind.to_prediction(outputs * calibration.slope + calibration.intercept)
            weight_index = self.get_subsampled_mask(task, label).astype(np.int32)
            weighted = BootstrapMetrics(np.array([[1], [stride]], np.uint8), weight_index)
            replicates = task.kind.compute_replicates(weighted, label, prediction)
            metrics = dict([task.kind.validation_metric])
            if self.include_auroc and "auroc" in replicates:
                metrics["auroc"] = "auroc"
            task_scores[task.name] = {
                f"{task.name}/{title}": suppress_small_cell(get_point_estimate(replicates[metric]), patient_count)
                for title, metric in metrics.items()
            }
        return task_scores

"""The inference context: a loaded model and the stays to score."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from efficare.artifacts.bundle import Bundle, load_bundle
from efficare.artifacts.calibration import RawOutputs, format_uncalibrated_warning
from efficare.data.dataset import Dataset
from efficare.data.encoded import EncodedEvents
from efficare.data.reading import build_probe_batch, map_stays, split_by_row_group
from efficare.data.stays import Stays
from efficare.distributed import SINGLE_PROCESS, ProcessGroup
from efficare.inference.config import DeviceConfig
from efficare.inference.forward import concatenate_raw_outputs, score_samples
from efficare.models.devices import select_backend, select_device
from efficare.tasks.base import Task
from efficare.tasks.registry import load_labelled_tasks
from efficare.utils.console import log_info
from efficare.utils.errors import require

Observer = Callable[[Stays, Sequence[EncodedEvents]], None]
"""A callback that receives each group of stays and its events. Calls are sequential."""


class InferenceContext:
    def __init__(self, model: str, bundle: Bundle, dataset: Dataset, split: str) -> None:
        self.model = model
        self.bundle = bundle
        self.dataset = dataset
        self.split = split
        self.table = dataset.get_stays(split)
        require(self.table.num_rows, f"{dataset.path} has no stays in the {split} split; pass another --split")
        self.stays = dataset.get_stay_arrays(split)
        self.notes: list[str] = []
        """Caveats about the selected stays and labels."""

    @classmethod
    def open(cls, config: DeviceConfig, split: str, process_group: ProcessGroup = SINGLE_PROCESS) -> InferenceContext:
        dataset = Dataset(config.dataset)
        bundle = load_bundle(config.model, config.tracking_uri)
        fingerprint = [dataset.fingerprint, bundle.fingerprint, repr(bundle.calibration)]
        fingerprints = process_group.all_gather_object(fingerprint)
        is_consistent = fingerprints.count(fingerprints[0]) == process_group.size
        require(is_consistent, "--model or --dataset differs between hosts; copy it to each")
        bundle.network.to(select_device(config.device, process_group.local_rank))
        torch.set_num_threads(1)
        context = cls(config.model, bundle, dataset, split)
        load_probe_batch = partial(build_probe_batch, dataset, bundle.vocabulary, context.stays)
        bundle.network.backend = select_backend(config.backend, bundle.network, load_probe_batch)
        return context

    def for_model(self, model: str, bundle: Bundle) -> InferenceContext:
        context = copy.copy(self)
        context.model = model
        context.bundle = bundle
        return context

    def select_rows(self, rows: np.ndarray) -> InferenceContext:
        """Return a context for a subset of the stays. `rows` must be in ascending order."""
        context = copy.copy(self)
        context.table = self.table.take(rows)
        context.stays = self.stays.take(rows)
        return context

    def sample(self, max_stay_count: int) -> InferenceContext:
        """Return a context for at most `max_stay_count` stays, sampled by row group to minimize reads."""
        groups = split_by_row_group(self.stays)
        shuffled = np.concatenate([groups[group] for group in np.random.default_rng(0).permutation(len(groups))])
        return self.select_rows(np.sort(shuffled[:max_stay_count]))

    def map[Result](
        self,
        function: Callable[[Stays, Sequence[EncodedEvents]], Result],
        observers: Sequence[Observer] = (),
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Iterator[Result]:
        """Apply `function` to each group of stays. Each rank observes its groups; only rank 0 yields the results."""

        def process_stays(stays: Stays, events: Sequence[EncodedEvents]) -> tuple[Stays, Sequence, Result]:
            return stays, events, function(stays, events)

        def iterate_local_results() -> Iterator[Result]:
            parts = map_stays(self.dataset, self.bundle.vocabulary, self.stays, process_stays, process_group)
            for stays, events, result in parts:
                for observer in observers:
                    observer(stays, events)
                yield result

        yield from process_group.gather_to_main_process(iterate_local_results())

    def get_labelled_tasks(self) -> list[Task]:
        """Return the model's tasks for which the dataset has labels."""
        tasks = load_labelled_tasks(self.dataset, self.bundle.tasks)
        for task in tasks:
            definition = self.bundle.heads.get_task(task.name).definition
            note = f"The model learned {task.name} as {definition}, but this dataset defines it as {task.definition}."
            if definition != task.definition and note not in self.notes:
                self.notes = [*self.notes, note]
        return tasks

    def compute_raw_outputs(
        self, tasks: Sequence[Task], observers: Sequence[Observer] = (), process_group: ProcessGroup = SINGLE_PROCESS
    ) -> dict[str, RawOutputs]:
        score = partial(score_samples, self.bundle.network, self.bundle.vocabulary, tasks)
        return concatenate_raw_outputs(list(self.map(score, observers, process_group)))

    def get_stay_indices(self, stay: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.stays.stay, stay)

    def list_caveats(self, unknown_fraction: float) -> list[str]:
        notes = self.dataset.list_caveats()
        provenance = self.bundle.provenance
        rules = self.dataset.rules
        model_rules = self.bundle.rules
        if model_rules.event_time != rules.event_time:
            notes.append(f"The model was trained with --event-time {model_rules.event_time}, unlike this dataset.")
        elif (delay := model_rules.lab_delay_minutes) != rules.lab_delay_minutes:
            notes.append(f"The model was trained with --lab-delay-minutes {delay}, unlike this dataset.")
        if model_rules.lookback_hours != rules.lookback_hours:
            notes.append(
                f"The model was trained with --lookback-hours {model_rules.lookback_hours:g}, unlike this dataset."
            )
        if provenance.data.synthetic and not self.dataset.manifest.synthetic:
            notes.append("The model was trained on synthetic data.")
        if provenance.training.uncalibrated:
            notes.append(format_uncalibrated_warning(self.bundle.tasks, provenance.training.uncalibrated))
        unknown_note = f"Events that are not in the model's vocabulary and are ignored: {unknown_fraction:.1%}."
        return [*notes, *self.notes, unknown_note]

    def log_caveats(self, unknown_fraction: float) -> None:
        for caveat in self.list_caveats(unknown_fraction):
            log_info(caveat)

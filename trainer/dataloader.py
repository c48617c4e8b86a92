"""Data loading: assigns stays and their samples to steps, and selects each step's batch from the rank's events.

Every rank derives the same plan from the stays table, so all agree on the step count and the global sample counts
without communication.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from efficare.data.collate import Batch, copy_to_device
from efficare.data.stays import Stays
from efficare.data.store import EventStore, InputDropout
from efficare.distributed import ProcessGroup
from efficare.models.heads import Heads, Target
from efficare.models.recipe import MAX_TRAINING_HOURS, SAMPLED_HOURS_PER_STAY, TRAINING_SAMPLING, Recipe
from efficare.tasks.base import Samples, Sampling, Task
from efficare.tasks.types import Binary
from trainer.rank_events import HOUR_COST, RankEvents, estimate_costs, split_by_cost
lazy from efficare.utils.workers import prefetch

# With fewer stays per thread, Python overhead outweighs the gain from another thread.
MIN_STAYS_PER_THREAD = 32


def shuffle_stays(costs: np.ndarray, ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order of the stays, in which any range has about the same cost on each rank."""
    order = rng.permutation(len(costs))
    cumulative_costs = np.zeros(len(costs))
    for rank in np.unique(ranks):
        rank_costs = costs[order[is_on_rank := ranks[order] == rank]]
        cumulative_costs[is_on_rank] = np.cumsum(rank_costs) - rank_costs / 2
    return order[np.argsort(cumulative_costs, kind="stable")]


class LossTarget(NamedTuple):
    """A task's samples in a microbatch."""

    row: Tensor
    target: Tensor
    weight: Tensor
    """A task's weights in a step sum to 1 over all ranks, so that their gradients are summed. 0 for padding."""


class Microbatch(NamedTuple):
    """The part of a global batch that one thread of one rank processes."""

    batch: Batch
    targets: list[LossTarget]
    output_counts: np.ndarray

    def to(self, device: torch.device) -> Microbatch:
        targets = [LossTarget(*(copy_to_device(tensor, device) for tensor in target)) for target in self.targets]
        return Microbatch(self.batch.to(device), targets, self.output_counts)


@dataclass(frozen=True)
class EpochPlan:
    """One rank's samples of an epoch. Row indices refer to the concatenation of its stays in training order."""

    stay_indices: np.ndarray
    """Indices into the rank's store, in training order."""
    step_offsets: np.ndarray
    """Shape (steps + 1,): offsets into `stay_indices`. A rank may have no stay in a step."""
    stay_offsets: np.ndarray
    """Shape (stays + 1,): offsets into rows."""
    output_counts: np.ndarray
    targets: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
    """For each task, the fields of `LossTarget` for the whole epoch, in the order of the stays."""
    dropout: InputDropout

    def build_microbatch(self, store: EventStore, start: int, stop: int) -> Microbatch:
        """Select the stays `stay_indices[start:stop]` from `store`."""
        first_row, end_row = self.stay_offsets[[start, stop]]
        targets = []
        for row, target, weight in self.targets:
            samples = slice(*row.searchsorted([first_row, end_row]))
            targets.append(
                LossTarget(*map(torch.from_numpy, (row[samples] - first_row, target[samples], weight[samples])))
            )
        batch = store.select_batch(self.stay_indices[start:stop], self.dropout)
        return Microbatch(batch, targets, self.output_counts[first_row:end_row])


class Positives(NamedTuple):
    """A binary task's positive hours, such as those before an onset. They cause most of the gradient's variance."""

    stay_numbers: np.ndarray
    """The stays that have one."""
    stride: int
    """Selects about SAMPLED_HOURS_PER_STAY of them in each such stay."""


@dataclass(frozen=True)
class DataLoader:
    events: RankEvents
    stays: Stays
    """The training stays of all ranks."""
    ranks: np.ndarray
    tasks: Sequence[Task]
    heads: Heads
    recipe: Recipe
    batch_size: int
    seed: int
    process_group: ProcessGroup

    def draw_sampling(self, epoch: int) -> Sampling:
        """Draw an epoch's hours and seed from (seed, epoch) alone, so that a resumed run draws the same."""
        stride = self.recipe.get_hour_stride(np.minimum(self.stays.bucket_counts, MAX_TRAINING_HOURS))
        return Sampling(MAX_TRAINING_HOURS, stride, int(np.random.default_rng([self.seed, epoch]).integers(1 << 30)))

    @cached_property
    def positives(self) -> dict[Task, Positives]:
        positives = {}
        for task in self.tasks:
            if task.timing == "hourly" and isinstance(task.kind, Binary):
                stay_index, _, label = task.get_samples(self.stays, TRAINING_SAMPLING)
                stay_numbers, counts = np.unique(self.stays.stay[stay_index[label > 0]], return_counts=True)
                if len(counts):
                    positives[task] = Positives(stay_numbers, math.ceil(counts.mean() / SAMPLED_HOURS_PER_STAY))
        return positives

    def draw_samples(self, task: Task, stays: Stays, sampling: Sampling) -> tuple[Samples, np.ndarray]:
        """Return an epoch's samples and their inverse-probability weights."""
        samples = task.get_samples(stays, sampling)
        if not sampling.stride or task not in self.positives or self.positives[task].stride >= sampling.stride:
            return samples, np.ones(len(samples.hour))
        stay_numbers, stride = self.positives[task]
        (stay_indices,) = np.nonzero(np.isin(stays.stay, stay_numbers))
        dense = task.get_samples(stays.take(stay_indices), sampling._replace(stride=stride))
        dense = replace(dense, stay_index=stay_indices[dense.stay_index])
        samples = Samples.merge([samples.take(samples.label == 0), dense.take(dense.label > 0)])
        return samples, np.where(samples.label > 0, stride / sampling.stride, 1)

    def count_store_outputs(self, epochs: Iterable[int]) -> np.ndarray:
        """Return the output count that each row of the store needs in any of `epochs`."""
        store = self.events.store
        targets = (
            Target.locate(task, self.draw_samples(task, store.stays, sampling)[0], store.stay_offsets)
            for sampling, task in product(map(self.draw_sampling, epochs), self.tasks)
        )
        return self.heads.compute_output_counts(targets, store.stay_offsets[-1])

    def plan_epoch(self, epoch: int) -> EpochPlan:
        sampling = self.draw_sampling(epoch)
        dropout = InputDropout(self.recipe.event_dropout, self.recipe.hour_dropout, sampling.seed)
        costs = estimate_costs(self.stays, MAX_TRAINING_HOURS)
        order = shuffle_stays(costs, self.ranks, np.random.default_rng(sampling.seed))
        stays = self.stays.take(order)
        hour_counts = np.minimum(stays.bucket_counts, MAX_TRAINING_HOURS)
        is_local = self.ranks[order] == self.process_group.rank
        step = np.arange(len(stays)) // self.batch_size
        row_offsets = np.concatenate([[0], np.cumsum(hour_counts * is_local)])
        local_targets, targets = [], []
        for task in self.tasks:
            samples, weight = self.draw_samples(task, stays, sampling)
            sample_step = step[samples.stay_index]
            weight /= np.bincount(sample_step, weight)[sample_step]
            is_local_sample = is_local[samples.stay_index]
            samples, weight = samples.take(is_local_sample), weight[is_local_sample]
            local_targets.append(Target.locate(task, samples, row_offsets))
            target = task.kind.encode_target(samples.label).astype(np.float32)
            targets.append((local_targets[-1].row, target, weight.astype(np.float32)))
        return EpochPlan(
            stay_indices=(np.cumsum(self.ranks == self.process_group.rank) - 1)[order[is_local]],
            step_offsets=np.searchsorted(step[is_local], np.arange(step[-1] + 2)),
            stay_offsets=np.concatenate([[0], np.cumsum(hour_counts[is_local])]),
            output_counts=self.heads.compute_output_counts(local_targets, row_offsets[-1]),
            targets=targets,
            dropout=dropout,
        )

    def load_steps(self, plan: EpochPlan) -> Iterator[list[Microbatch]]:
        """Yield each step's microbatches. With several threads, they are selected ahead in the background."""
        store, thread_count = self.events.store, self.events.thread_count
        costs = (store.event_counts + HOUR_COST * store.hour_counts)[plan.stay_indices]
        max_count = thread_count if self.events.device.type == "cpu" else 1

        def build_step(start: int, stop: int) -> list[Microbatch]:
            parts = split_by_cost(costs[start:stop], min(max_count, (stop - start) // MIN_STAYS_PER_THREAD))
            return [plan.build_microbatch(store, start + part.start, start + part.stop) for part in parts]

        steps = map(build_step, plan.step_offsets[:-1], plan.step_offsets[1:], strict=True)
        return prefetch(steps) if thread_count > 1 else steps

"""Runs a network over the hours of stays, so that each prediction uses only the events as known at that hour.

Most stays need one forward pass. If a correction revises past events, the hours from the revised one onward are
replayed from the preceding recurrent state. The cost depends on the age of the revised events, not the stay's length.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from efficare.artifacts.calibration import RawOutputs
from efficare.data.collate import Batch, BatchStart, collate_stays, enter_inference_mode
from efficare.data.encoded import EncodedEvents
from efficare.data.events import to_hour_bucket
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.models.base import Network
from efficare.models.heads import find_targets
from efficare.tasks.base import Task


def run_network(network: torch.nn.Module, batch: Batch, output_counts: np.ndarray) -> np.ndarray:
    device = next(network.parameters()).device
    with enter_inference_mode(device):
        return network(batch.to(device), output_counts).cpu().numpy()


class RecurrentState(NamedTuple):
    """The fixed-size state of a stay after its first `hours` hours."""

    hours: int
    demographics: np.ndarray
    state: dict[str, np.ndarray] | None = None


def get_continuation_start(states: Sequence[RecurrentState]) -> BatchStart:
    hours = np.array([stay.hours for stay in states])
    return BatchStart(hours, np.stack([stay.demographics for stay in states]))


def forward_with_state(
    network: Network, batch: Batch, states: Sequence[RecurrentState], output_counts: np.ndarray
) -> tuple[np.ndarray, list[RecurrentState]]:
    """Continue each stay from its recurrent state, on the CPU. Return the outputs and the new states."""
    zero_state = {name: np.zeros(size, np.float32) for name, size in network.state_sizes.items()}
    state = {name: np.stack([(stay.state or zero_state)[name] for stay in states]) for name in zero_state}
    outputs = run_network(network, replace(batch, state=state), output_counts)
    last_rows = batch.stay_offsets[1:] - 1
    hours = (batch.hour[last_rows] + 1).tolist()
    demographics = batch.demographics[batch.demographics_index[last_rows]].numpy()
    # Copy, because a view would keep the whole batch's state in memory.
    stay_states = [{name: array[stay].copy() for name, array in state.items()} for stay in range(len(states))]
    return outputs, list(map(RecurrentState, hours, map(np.copy, demographics), stay_states, strict=True))


def compute_hourly_outputs(
    network: Network,
    vocabulary: Vocabulary,
    start: BatchStart,
    events: Sequence[EncodedEvents],
    hours: np.ndarray,
    output_counts: np.ndarray | None = None,
) -> np.ndarray:
    """Return one row for each of the first `hours` hours of each stay, with `output_counts` valid outputs, or all."""
    if output_counts is None:
        output_counts = np.full(hours.sum(), network.config.heads.width)
    first_rows = np.cumsum(hours) - hours
    events = list(events)
    replays = []
    for stay, stay_events in enumerate(events):
        if (stay_events.find_revisions()[0] < hours[stay]).any():
            replays.append(Replay(stay_events, int(hours[stay]), start.demographics[stay], int(first_rows[stay])))
        elif stay_events.rank is not None and (np.diff(stay_events.rank) < 0).any():
            # A correction within one bucket needs no replay, but its rank determines the last weight and height.
            events[stay] = stay_events.as_of(hours[stay])
    outputs = run_network(network, collate_stays(start, events, vocabulary, hours), output_counts)
    if replays and not next(network.parameters()).is_cpu:
        network = copy.deepcopy(network).cpu()  # only the CPU kernels accept an initial state
    # Each iteration batches the next segment of every stay that has one left.
    while segments := [(replay, segment) for replay in replays if (segment := next(replay.segments, None))]:
        states = [replay.states[segment.start] for replay, segment in segments]
        lengths = np.array([segment.stop - segment.start for _, segment in segments])
        segment_events = [replay.get_events(segment) for replay, segment in segments]
        batch = collate_stays(get_continuation_start(states), segment_events, vocabulary, lengths)
        buckets = batch.hour.numpy()
        rows = buckets + np.repeat([replay.first_row for replay, _ in segments], lengths)
        is_output = buckets >= np.repeat([segment.first_output_bucket for _, segment in segments], lengths)
        replayed_outputs, states = forward_with_state(network, batch, states, output_counts[rows] * is_output)
        outputs[rows[is_output]] = replayed_outputs[is_output]
        for (replay, segment), state in zip(segments, states, strict=True):
            replay.states[segment.stop] = state
    return outputs


class ReplaySegment(NamedTuple):
    """The hourly buckets [start, stop) of a stay, run on the events as known at hour `as_of`."""

    start: int
    stop: int
    as_of: int
    first_output_bucket: int
    """Earlier buckets only rebuild the state. Their predictions predate the revision and are not overwritten."""


class Replay:
    def __init__(self, events: EncodedEvents, hours: int, demographics: np.ndarray, first_row: int) -> None:
        assert events.effective_at is not None and events.rank is not None
        order = np.argsort(events.rank)
        self.events = events.take(order)
        self.buckets = to_hour_bucket(events.effective_at[order])
        self.first_row = first_row
        self.states = {0: RecurrentState(0, demographics)}
        self.segments = plan_replay_segments(*events.find_revisions(), hours)

    def get_events(self, segment: ReplaySegment) -> EncodedEvents:
        first, stop = np.searchsorted(self.buckets, [segment.start, segment.stop])
        return self.events.take(slice(first, stop)).as_of(segment.as_of)


def plan_replay_segments(
    revision_buckets: np.ndarray, revised_buckets: np.ndarray, hours: int
) -> Iterator[ReplaySegment]:
    """Split a stay into segments at each revision, and at each bucket from which a later revision must restart.

    `revision_buckets` holds the buckets in which revisions arrive, and `revised_buckets` the earliest that each alters.
    """
    revised_buckets = revised_buckets[revision_buckets < hours].tolist()
    revision_buckets = revision_buckets[revision_buckets < hours].tolist()
    last_needed_by = dict(zip(revised_buckets, revision_buckets, strict=True))
    restarts = np.unique(revised_buckets)
    passes = zip([0, *revised_buckets], [0, *revision_buckets], [*revision_buckets, hours], strict=True)
    for start, first_output_bucket, stop in passes:
        inner_restarts = restarts[np.searchsorted(restarts, start, "right") : np.searchsorted(restarts, stop)].tolist()
        needed_restarts = [bucket for bucket in inner_restarts if last_needed_by[bucket] > first_output_bucket]
        for first, last in pairwise([start, *needed_restarts, stop]):
            if first < last:
                yield ReplaySegment(first, last, stop, first_output_bucket)


def score_samples(
    network: Network, vocabulary: Vocabulary, tasks: Iterable[Task], stays: Stays, events: Sequence[EncodedEvents]
) -> dict[str, RawOutputs]:
    heads = network.config.heads
    stay_offsets = np.cumsum([0, *stays.bucket_counts])
    targets = find_targets(tasks, stays, stay_offsets)
    output_counts = heads.compute_output_counts(targets, stay_offsets[-1])
    start = BatchStart.from_stays(stays)
    outputs = compute_hourly_outputs(network, vocabulary, start, events, stays.bucket_counts, output_counts)
    raw_outputs = {}
    for task, samples, row in targets:
        task_outputs = outputs[row, heads.get_columns(task)]
        raw_outputs[task.name] = RawOutputs(stays.stay[samples.stay_index], samples.hour, samples.label, task_outputs)
    return raw_outputs


def concatenate_raw_outputs(parts: Sequence[Mapping[str, Iterable[np.ndarray]]]) -> dict[str, RawOutputs]:
    """Concatenate partial results, sorted by stay. A `RawOutputs` received from another rank is a plain list."""
    parts = [part for part in parts if part]
    return {task: RawOutputs.merge(part[task] for part in parts) for task in (parts[0] if parts else ())}

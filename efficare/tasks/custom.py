"""Tasks with stored labels: a table of samples, one onset per stay, or PhysioNet 2019's sepsis (Reyna et al., 2020).

All refer to stays by the dataset's `stay` number.
"""

from dataclasses import dataclass, replace

import numpy as np

from efficare.data.events import EPSILON_HOURS
from efficare.data.stays import Stays, count_whole_hours
from efficare.tasks.base import NO_SUBSAMPLING, Samples, Sampling, Task, TaskSpec, expand_hour_ranges, parse_spec_fields
from efficare.tasks.types import Binary
from efficare.utils.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledTask(Task):
    """A task with explicit labels. Its three arrays have one entry per sample, sorted by stay and hour."""

    stay: np.ndarray
    sample_hour: np.ndarray
    label: np.ndarray
    may_be_charted_state: bool = True

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        stay_numbers = stays.stay.astype(self.stay.dtype)  # otherwise each search would convert the whole table
        first_row = np.searchsorted(self.stay, stay_numbers)
        last_row = np.searchsorted(self.stay, stay_numbers, side="right") - 1
        stay_index, row = expand_hour_ranges(first_row, last_row)
        hour = self.sample_hour[row].astype(np.int64)
        if self.timing == "end":
            hour = np.minimum(hour, sampling.max_hours)
        mask = hour <= sampling.max_hours
        if self.timing == "hourly" and sampling.stride:
            mask &= (hour - sampling.get_first_hours(stays)[stay_index]) % sampling.stride == 0
        return Samples(stay_index[mask], hour[mask], self.label[row[mask]])

    def align_labels_to(self, spec: TaskSpec) -> Task:
        label = spec.kind.recode_labels(self.label, self.kind)
        if label is None:
            raise InputError(self.format_mismatch_error(spec))
        return replace(self, kind=spec.kind, label=label)


@dataclass(frozen=True, kw_only=True, eq=False)
class OnsetTask(Task):
    """A task that predicts, at every hour before the onset, whether the onset occurs within `horizon` hours."""

    onset: np.ndarray
    """Hours since admission, indexed by `stay`. Infinite for a stay without an onset."""
    first_visible: np.ndarray | None = None
    """When a qualifying value first appeared, even if it was later corrected. None if this always equals `onset`."""
    horizon: int
    weight: float = 4.0
    paper_weight: float = 2.0
    may_be_charted_state: bool = True

    def get_onset_hours(self, stays: Stays) -> np.ndarray:
        return self.onset[stays.stay]

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        onset = self.get_onset_hours(stays)
        # A stay that has not ended is right-censored, so its last `horizon` hours have no label.
        last_known = count_whole_hours(np.where(stays.ended, stays.hours, stays.hours - self.horizon))
        first_visible = onset if self.first_visible is None else self.first_visible[stays.stay]
        last_before_onset = np.ceil(first_visible - EPSILON_HOURS) - 1
        stay, hour = sampling.get_sample_hours(stays, 1, np.minimum(last_known, last_before_onset).astype(np.int64))
        return Samples(stay, hour, (onset[stay] - EPSILON_HOURS <= hour + self.horizon).astype(np.float64))


# The challenge's labels turn positive this many hours before the onset.
LEAD_HOURS = 6
FALSE_ALARM_GAIN = -0.05
MAX_ALARM_GAIN = 2
SEPSIS = TaskSpec(
    name="sepsis",
    kind=Binary(),
    title="Sepsis within 6 hours",
    timing="hourly",
    outcome="onset",
    horizon=LEAD_HOURS,
    definition="the labels of PhysioNet 2019",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Sepsis(LabelledTask):
    weight: float = 4.0
    paper_weight: float = 2.0
    has_utility: bool = True
    may_be_charted_state: bool = False

    def get_training_task(self) -> Task:
        return UtilitySoftLabelTask(**parse_spec_fields(self.to_dict()), weight=self.weight, base_task=self)

    def get_onset_hours(self, stays: Stays) -> np.ndarray:
        stay_index, hour, label = self.get_samples(stays)
        onset = np.full(len(stays), np.inf)
        np.minimum.at(onset, stay_index[label == 1], hour[label == 1] + LEAD_HOURS)
        return onset

    def compute_alarm_gains(self, stays: Stays, samples: Samples) -> np.ndarray:
        """Reward alarms from 12 hours before onset to 3 after. From hour -6 on, add the avoided miss penalty."""
        since_onset = samples.hour - self.get_onset_hours(stays)[samples.stay_index]
        is_early = since_onset <= -6
        gain = np.zeros(len(since_onset))
        gain[is_early] = np.maximum((since_onset[is_early] + 12) / 6, FALSE_ALARM_GAIN)
        is_late = ~is_early & (since_onset <= 3)
        gain[is_late] = (3 - since_onset[is_late]) / 9 + 2 * (since_onset[is_late] + 6) / 9
        return gain


@dataclass(frozen=True, kw_only=True, eq=False)
class UtilitySoftLabelTask(Task):
    """Sepsis with soft labels: the normalized gain of an alarm. Their mean is close to that of the binary labels."""

    base_task: Sepsis

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        samples = self.base_task.get_samples(stays, sampling)
        return replace(samples, label=self.base_task.compute_alarm_gains(stays, samples).clip(0) / MAX_ALARM_GAIN)

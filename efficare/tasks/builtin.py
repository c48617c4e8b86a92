"""The built-in tasks: the four tasks of the MIMIC-III benchmark (Harutyunyan et al., 2019).

A dataset provides each task in TASKS for which it has samples.
"""

from dataclasses import dataclass

import numpy as np

from efficare.data.benchmark import get_phenotype_names
from efficare.data.events import EPSILON_HOURS
from efficare.data.stays import Stays, count_whole_hours
from efficare.tasks.base import NO_SUBSAMPLING, Samples, Sampling, Task
from efficare.tasks.types import Binary, Multilabel, RemainingStay

MORTALITY_HOUR = 48
FIRST_HOURLY_SAMPLE = 5
DECOMPENSATION_HORIZON = 24
SURVIVAL_DAYS = (7, 14, 30, 90, 365)
HOSPITAL_DAYS = (7, 14, 28)


def compute_sample_masks(
    hours: np.ndarray, ended: np.ndarray, first_event_hour: np.ndarray, mortality: np.ndarray, death_hour: np.ndarray
) -> dict[str, np.ndarray]:
    """Apply the benchmark's sample eligibility rules, and return the results as columns of the stays table.

    `death_hour` is infinite if there was no death, and NaN if unknown.
    """
    outcome_known = ~np.isnan(mortality)
    last_alive = count_whole_hours(np.fmin(hours, death_hour).clip(0))
    is_long_enough = hours >= MORTALITY_HOUR - EPSILON_HOURS
    return {
        "mortality_sample": outcome_known & is_long_enough & (first_event_hour < MORTALITY_HOUR + EPSILON_HOURS),
        "first_sample_hour": np.maximum(FIRST_HOURLY_SAMPLE, np.floor(first_event_hour) + 1).astype(np.int64),
        "last_decompensation_hour": np.where(outcome_known & ~np.isnan(death_hour), last_alive, 0),
        "last_length_of_stay_hour": np.where(ended, count_whole_hours(hours), 0),
    }


def get_last_hour_alive(stays: Stays) -> np.ndarray:
    """Return each stay's last hour with the patient alive and in the unit, or 0 if the outcome is unknown."""
    return count_whole_hours(np.fmin(stays.hours, stays.death_hour).clip(0)) * ~np.isnan(stays.mortality)


class HourlyInHospitalMortality(Task):
    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        stay, hour = sampling.get_sample_hours(stays, 1, get_last_hour_alive(stays))
        return Samples(stay, hour, stays.mortality[stay])


@dataclass(frozen=True, kw_only=True, eq=False)
class InHospitalMortality(Task):
    """In-hospital mortality, predicted once at `hour` for patients who are then alive and in the unit."""

    hour: int

    def get_eligible_mask(self, stays: Stays) -> np.ndarray:
        return get_last_hour_alive(stays) >= self.hour

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        (stay,) = np.nonzero(self.get_eligible_mask(stays) & (self.hour <= sampling.max_hours))
        return Samples(stay, np.full(len(stay), self.hour), stays.mortality[stay])

    def get_hourly_variant(self) -> Task:
        name = f"{self.name} at every hour"
        return HourlyInHospitalMortality(name=name, kind=self.kind, title=self.title, timing="hourly", head=self.name)

    def get_auxiliary_tasks(self) -> list[Task]:
        return [FOLLOW_UP]


class BenchmarkMortality(InHospitalMortality):
    def get_eligible_mask(self, stays: Stays) -> np.ndarray:
        return stays.mortality_sample


class FollowUp(Task):
    """Auxiliary labels: death within each of SURVIVAL_DAYS, and a hospital stay longer than each of HOSPITAL_DAYS."""

    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        is_known = ~np.isnan(stays.survival_days + stays.hospital_days)
        stay, hour = sampling.get_sample_hours(stays, 1, get_last_hour_alive(stays) * is_known)
        labels = [stays.survival_days[:, None] <= SURVIVAL_DAYS, stays.hospital_days[:, None] > HOSPITAL_DAYS]
        return Samples(stay, hour, np.hstack(labels)[stay].astype(np.float32))


class Decompensation(Task):
    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        stay, hour = sampling.get_sample_hours(stays, stays.first_sample_hour, stays.last_decompensation_hour)
        dies_within_horizon = (stays.mortality[stay] == 1) & (stays.death_hour[stay] - hour < DECOMPENSATION_HORIZON)
        return Samples(stay, hour, dies_within_horizon.astype(np.float64))

    def get_onset_hours(self, stays: Stays) -> np.ndarray:
        return stays.death_hour


class LengthOfStay(Task):
    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        stay, hour = sampling.get_sample_hours(stays, stays.first_sample_hour, stays.last_length_of_stay_hour)
        # Round to six decimals, as the listfiles do, so that 24 hours does not become 23.999999999.
        return Samples(stay, hour, np.round(stays.hours[stay] - hour, 6).clip(0))


class Phenotyping(Task):
    def get_samples(self, stays: Stays, sampling: Sampling = NO_SUBSAMPLING) -> Samples:
        (stay,) = np.nonzero(stays.phenotype_sample)
        return Samples(stay, np.minimum(stays.bucket_counts[stay], sampling.max_hours), stays.phenotypes[stay])


MORTALITY = BenchmarkMortality(
    name="in-hospital-mortality",
    kind=Binary(),
    title="Death in hospital",
    timing="some hours",
    hour=MORTALITY_HOUR,
    explained_at=MORTALITY_HOUR,
    column="mortality",
    paper_weight=0.2,
    required_data="known outcomes of stays of 48 hours or more",
    listfile_has_hours=False,
)
DECOMPENSATION = Decompensation(
    name="decompensation",
    kind=Binary(),
    title="Death within 24 hours",
    timing="hourly",
    explained_at=MORTALITY_HOUR,
    outcome="death",
    horizon=DECOMPENSATION_HORIZON,
    weight=4.0,
    paper_weight=2.0,
    required_data="times of death",
)
LENGTH_OF_STAY = LengthOfStay(
    name="length-of-stay",
    kind=RemainingStay(),
    title="Remaining stay",
    timing="hourly",
    explained_at=MORTALITY_HOUR,
    column="remaining_hours",
    required_data="times of discharge",
)
PHENOTYPING = Phenotyping(
    name="phenotyping",
    kind=Multilabel(tuple(get_phenotype_names())),
    title="Diagnoses",
    timing="end",
    column="",
    weight=4.0,
    required_data="diagnoses",
)
FOLLOW_UP = FollowUp(
    name="follow-up",
    kind=Multilabel(
        (*(f"dead by day {n}" for n in SURVIVAL_DAYS), *(f"in hospital after day {n}" for n in HOSPITAL_DAYS))
    ),
    title="Follow-up",
    timing="some hours",
    training_only=True,
    weight=4.0,
)
TASKS: list[Task] = [MORTALITY, DECOMPENSATION, LENGTH_OF_STAY, PHENOTYPING]

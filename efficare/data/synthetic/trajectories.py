"""Simulation of stays. A latent severity drifts hourly and determines the hazards of death and discharge."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from efficare.data.benchmark import PHENOTYPE_COUNT

MAX_SIMULATED_HOURS = 2400
HOUR = 3600
DAY = 86_400
YEAR = 365 * DAY
YEAR_2100 = 4_102_444_800
PREVALENCE = np.array([21, 7, 10, 32, 13, 13, 21, 7, 27, 32, 10, 19, 29, 42, 27, 7, 13, 9, 5, 4, 9, 14, 18, 14, 8])
SEVERITY_WEIGHTS = np.array([3, 3, 1, 1, 1, 1, 1, 0, 1, -1, 0, 0, -1, -1, 2, 1, 0, 2, 0, 0, 1, 2, 4, 4, 5]) / 12


@dataclass(frozen=True)
class Trajectories:
    """One row per stay of a chunk of patients. Times are Unix seconds, and `died` is -1 for a survivor."""

    subject_id: np.ndarray
    hadm_id: np.ndarray
    icustay_id: np.ndarray
    female: np.ndarray
    born: np.ndarray
    intime: np.ndarray
    outtime: np.ndarray
    dischtime: np.ndarray
    died: np.ndarray
    transferred: np.ndarray
    phenotypes: np.ndarray
    severity: np.ndarray
    """Shape: stays × MAX_SIMULATED_HOURS."""


def simulate_trajectories(first_patient: int, patient_count: int, seed: int) -> Trajectories:
    rng = np.random.default_rng([seed, first_patient])
    newborn = rng.random(patient_count) < 0.168
    stay_counts = np.where(newborn, 1, np.minimum(rng.geometric(0.67, patient_count), 9))
    patient = np.repeat(np.arange(patient_count), stay_counts)
    first_stay = (np.cumsum(stay_counts) - stay_counts)[patient]
    stay_count = len(patient)
    visit = np.arange(stay_count) - first_stay
    age = np.where(newborn, 0, rng.normal(64, 16, patient_count).clip(18.5, 95))[patient]
    transferred = rng.random(stay_count) < 0.17
    readmitted = (visit == 1) & (rng.random(stay_count) < 0.16)

    phenotypes = rng.random((stay_count, PHENOTYPE_COUNT)) < PREVALENCE / 100
    baseline = rng.normal(-0.4, 0.45, stay_count) + phenotypes @ SEVERITY_WEIGHTS + 0.012 * (age - 64)
    severity = baseline[:, None] + sample_severity_drift(rng, stay_count)
    discharge_offset = rng.normal(0, 0.75, stay_count) + 1.02 * transferred + 1.67 * newborn[patient]
    hours, died_in_unit = sample_outcome(rng, severity, discharge_offset)
    last_severity = severity[np.arange(stay_count), hours.astype(int)]
    died_on_ward = ~died_in_unit & (rng.logistic(size=stay_count) < 1.2 * last_severity - 3.1)

    intime = YEAR_2100 + rng.integers(0, 80 * YEAR, patient_count)[patient] + visit * 200 * DAY
    length = np.round(hours * HOUR).astype(np.int64)
    intime[readmitted] = (intime + length + DAY)[np.flatnonzero(readmitted) - 1]
    ward_seconds = (rng.exponential(4 * DAY, stay_count) + HOUR).astype(np.int64)
    dischtime = intime + length + np.where(died_in_unit, 0, ward_seconds)
    dies = died_in_unit | died_on_ward
    previous_deaths = np.cumsum(dies) - dies
    is_alive_at_admission = previous_deaths == previous_deaths[first_stay]

    subject_id = first_patient + patient + 1
    # MIMIC-III de-identifies ages over 89 by moving the birth date back 300 years.
    born = (intime[first_stay] - np.where(age > 89, 300, age) * YEAR).astype(np.int64) // DAY * DAY
    columns = {
        "subject_id": subject_id,
        "hadm_id": 100_000 + subject_id * 10 + visit - readmitted,
        "icustay_id": 200_000 + subject_id * 10 + visit,
        "female": (rng.random(patient_count) < 0.44)[patient],
        "born": born,
        "intime": intime,
        "outtime": intime + length,
        "dischtime": dischtime,
        "died": np.where(dies, dischtime, -1),
        "transferred": transferred,
        "phenotypes": phenotypes,
        "severity": severity,
    }
    return Trajectories(**{name: column[is_alive_at_admission] for name, column in columns.items()})


def sample_severity_drift(rng: np.random.Generator, stay_count: int) -> np.ndarray:
    """Sample an Ornstein-Uhlenbeck path for each stay, with a time constant of 48 hours."""
    decay = np.exp(-1 / 48)
    std = 0.75
    shocks = rng.standard_normal((stay_count, MAX_SIMULATED_HOURS)) * std
    shocks[:, 1:] *= np.sqrt(1 - decay**2)
    return lfilter([1.0], [1.0, -decay], shocks, axis=1)


def sample_outcome(
    rng: np.random.Generator, severity: np.ndarray, discharge_offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hours until death or discharge, as competing risks, and whether the outcome was death."""
    hour = np.arange(MAX_SIMULATED_HOURS)
    stay_count = len(severity)
    discharge_ramp = np.minimum(1, (hour + 1) / 24) ** 2
    death_hazard = np.exp(1.7 * severity - 8.6)
    discharge_hazard = discharge_ramp * np.exp(-4.14 - 0.8 * severity - discharge_offset[:, None])
    cumulative_hazard = np.cumsum(death_hazard + discharge_hazard, axis=1)
    end = np.minimum((cumulative_hazard < rng.exponential(size=(stay_count, 1))).sum(axis=1), MAX_SIMULATED_HOURS - 2)
    end_index = np.arange(stay_count), end
    death_probability = death_hazard[end_index] / (death_hazard[end_index] + discharge_hazard[end_index])
    return end + rng.uniform(0.1, 1, stay_count), rng.random(stay_count) < death_probability

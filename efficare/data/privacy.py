"""Small-cell suppression: no statistic or name of fewer than MIN_PATIENTS patients enters a shareable output."""

from typing import Any

import numpy as np

from efficare.utils.jit import jit

MIN_PATIENTS = 5
NO_PATIENT = -1


def is_reportable(patient_count: Any) -> Any:
    """Return whether an aggregate over `patient_count` patients may be reported. An array of counts gives a mask."""
    return patient_count >= MIN_PATIENTS


def suppress_small_cell[Value](value: Value, patient_count: int) -> Value | None:
    """Return `value`, an aggregate over `patient_count` patients, or None if it would describe too few."""
    return value if is_reportable(patient_count) else None


@jit(inline="always")
def insert_patient(patient_sets: np.ndarray, row: int, patient: int) -> None:
    """Add `patient` to a row of `patient_sets`, a set of at most MIN_PATIENTS entries padded with NO_PATIENT."""
    for index in range(MIN_PATIENTS):
        if patient_sets[row, index] == NO_PATIENT or patient_sets[row, index] == patient:
            patient_sets[row, index] = patient
            return


@jit()
def merge_patient_sets(group: np.ndarray, group_count: int, patients: np.ndarray) -> np.ndarray:
    """Return the union of the rows of `patients` (rows × any width) for each `group`, as groups × MIN_PATIENTS."""
    patient_sets = np.full((group_count, MIN_PATIENTS), NO_PATIENT, np.int32)
    for row in range(len(group)):
        if patient_sets[group[row], -1] == NO_PATIENT:
            for index in range(patients.shape[1]):
                insert_patient(patient_sets, group[row], patients[row, index])
    return patient_sets


def count_patients(patient_sets: np.ndarray) -> np.ndarray:
    """Return the size of each set, which saturates at MIN_PATIENTS."""
    return np.count_nonzero(patient_sets != NO_PATIENT, axis=1)

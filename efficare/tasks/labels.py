"""Resolve a label file to a task: infer the task type and the timing, and encode the labels."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.data.dataset import Dataset
from efficare.data.events import EPSILON_HOURS, parse_values
from efficare.data.generic_schema import clean_names
from efficare.data.privacy import MIN_PATIENTS, is_reportable
from efficare.io.numbers import FALSE_STRINGS, TRUE_STRINGS
from efficare.tasks.base import TaskSpec
from efficare.tasks.config import TaskDefinition
from efficare.tasks.label_files import LABEL_COLUMNS, LabelFile
from efficare.tasks.stored import TaskData
from efficare.tasks.types import Binary, Multiclass, Multilabel, Regression, TaskType
from efficare.tasks.types.base import count_distinct
from efficare.utils.errors import require

# Integer labels are treated as classes if they have at most this many unique values.
MAX_INTEGER_CLASSES = 10
MAX_CLASSES = 100
BOOLEAN_LABEL_VALUES = dict.fromkeys(TRUE_STRINGS.to_pylist(), 1.0) | dict.fromkeys(FALSE_STRINGS.to_pylist(), 0.0)
TYPE_NAME_BY_COLUMN = {
    "boolean_value": Binary.name,
    "float_value": Regression.name,
    "categorical_value": Multiclass.name,
}


def resolve_label_file(name: str, file: LabelFile, definition: TaskDefinition, dataset: Dataset) -> TaskData:
    column = find_label_column(file)
    unique_labels = UniqueLabels(file.rows[column])
    kind_name = definition.kind or TYPE_NAME_BY_COLUMN.get(column) or unique_labels.infer_type_name()
    if kind_name != Multilabel.name:  # in a multilabel task, an empty cell means that all labels are negative
        file.skip_rows(unique_labels.is_empty[unique_labels.code], "without a label")

    stays = dataset.get_stay_arrays("all")
    if file.has_times:
        file.raise_for_invalid_rows(file.rows.hour.isna(), "the time is empty; fill it in, or remove the row")
        file.rows = file.rows.assign(hour=np.floor(file.rows.hour + EPSILON_HOURS))
        file.skip_rows(file.rows.hour < 1, "before the end of the first hour, when there is no prediction yet")
    else:
        file.rows = file.rows.assign(hour=stays.bucket_counts[file.rows.stay_index])
    require(len(file.rows), f"{file.table.path} has no row with a label and an hour from 1 on")
    file.rows = file.rows.iloc[np.lexsort([file.rows.hour, file.rows.stay_index])]

    stay_index = file.rows.stay_index.to_numpy()
    hour = file.rows.hour.to_numpy(np.int32)
    is_training = dataset.all_stays["split"].to_numpy()[stay_index] == "train"
    if not is_training.any():  # a test-only dataset has no training split
        is_training[:] = True
    training_patient = np.where(is_training, dataset.patient_indices[stay_index], -1)
    kind, label = encode_labels(file, unique_labels, kind_name, training_patient)
    require_two_classes(file, label[is_training])

    is_duplicate = np.concatenate([[False], (np.diff(stay_index) == 0) & (np.diff(hour) == 0)])
    if isinstance(kind, Multilabel) and definition.kind:  # long format, with one row per label
        label = np.logical_or.reduceat(label, np.flatnonzero(~is_duplicate))
    else:
        differs = (label != np.roll(label, 1, axis=0)).reshape(len(label), -1).any(axis=1)
        error_message = "conflicting label for the same stay and hour; keep one, or pass --kind multilabel"
        file.raise_for_invalid_rows(is_duplicate & differs, error_message)
        label = label[~is_duplicate]
        file.skip_rows(is_duplicate, "that repeat another")
    stay, hour = stays.stay[stay_index[~is_duplicate]], hour[~is_duplicate]
    timing: dict[str, Any] = infer_timing(stay, hour) if file.has_times else {"timing": "end"}
    spec = TaskSpec(name=name, kind=kind, title=name, definition=f"{kind.name} labels", **timing)
    return TaskData("samples", spec, {"stay": stay, "sample_hour": hour, "label": label}, file.skipped)


def find_label_column(file: LabelFile) -> str:
    """Return the name of the label column. A MEDS file may have all four value columns, three of them empty."""
    present = [name for name in LABEL_COLUMNS if file.table.has_column(name)]
    require(present, f"{file.table.path} has no column label; add it, or correct the header")
    non_empty = [name for name in present if (file.rows[name] != "").any()] or present[:1]
    require(len(non_empty) == 1, f"{file.table.path} has labels in both {' and '.join(non_empty)}; keep one")
    return non_empty[0]


def infer_timing(stay: np.ndarray, hour: np.ndarray) -> dict[str, Any]:
    is_consecutive = (np.diff(stay) == 0) & (np.diff(hour) == 1)
    shared_hour = int(hour[0]) if (hour == hour[0]).all() else None
    is_hourly = is_consecutive.sum() > 0.8 * len(hour)
    return {"timing": "hourly" if is_hourly else "some hours", "hour": shared_hour, "explained_at": shared_hour}


class UniqueLabels:
    """The unique values of a label column, each parsed once as a number, a boolean and text."""

    def __init__(self, cells: pd.Series) -> None:
        code, unique_values = pd.factorize(cells)
        self.code = pd.Series(code, cells.index)
        """Each row's index into the unique values."""
        values = parse_values(pa.array(unique_values, pa.string()), limits_and_pairs=False)
        self.number = values.number
        self.is_number = np.isfinite(values.number)
        texts = clean_names(values.text).fill_null("").to_pylist()
        self.text = [
            text if np.isnan(number) else f"{number:.15g}" for number, text in zip(self.number, texts, strict=True)
        ]
        self.is_empty = np.array([not text for text in self.text], bool)
        self.binary_value = np.array([BOOLEAN_LABEL_VALUES.get(text.lower(), np.nan) for text in self.text])

    def infer_type_name(self) -> str:
        is_non_empty = ~self.is_empty
        if not np.isnan(self.binary_value[is_non_empty]).any():
            return Binary.name
        numbers = np.unique(self.number[self.is_number])
        if len(numbers) > MAX_INTEGER_CLASSES or (self.is_number[is_non_empty].all() and (numbers % 1).any()):
            return Regression.name
        return Multilabel.name if self.has_list_values() else Multiclass.name

    def has_list_values(self) -> bool:
        """Return whether values are lists. Class names may contain commas, so comma-separated entries must recur."""
        lists = [split_list(text) for text in set(self.text)]
        occurrences = Counter(entry for entries in lists for entry in entries)
        recurs = any(len(entries) > 1 and min(occurrences[entry] for entry in entries) > 1 for entries in lists)
        return recurs or any(re.search("[;|]", text) for text in self.text)


def split_list(text: str) -> list[str]:
    entries = re.split("[;|]" if re.search("[;|]", text) else ",", text)
    return [entry.strip() for entry in entries if entry.strip()]


def encode_labels(
    file: LabelFile, unique_labels: UniqueLabels, kind_name: str, training_patient: np.ndarray
) -> tuple[TaskType, np.ndarray]:
    """Return the task type and one label per row. `training_patient` is -1 for rows outside the training split."""
    code = unique_labels.code[file.rows.index].to_numpy()
    is_training = training_patient >= 0
    if kind_name == Binary.name:
        label = unique_labels.binary_value[code]
        error_message = "the label is not a boolean; write 1 or 0, or pass another --kind"
        file.raise_for_invalid_rows(np.isnan(label), error_message)
        return Binary(), label
    if kind_name == Regression.name:
        label = unique_labels.number[code]
        error_message = "the label is not a number; correct it, or pass another --kind"
        file.raise_for_invalid_rows(~np.isfinite(label), error_message)
        require_two_classes(file, label[is_training])
        patient_count = count_distinct(training_patient[is_training])
        # The labels' mean and standard deviation are stored in bundles.
        require(is_reportable(patient_count), f"{file.table.path} has under {MIN_PATIENTS} training patients; add more")
        return Regression.from_labels(label[is_training]), label

    is_list = kind_name == Multilabel.name
    entries = [split_list(text) if is_list else [text] for text in unique_labels.text]
    names, has_name = build_class_table(file, entries, np.bincount(code, minlength=len(entries)))
    for column in has_name.T:
        # Bundles store the class names, and a rare name may be free text that identifies a patient.
        row_mask = column[code]
        class_patient_count = count_distinct(training_patient[row_mask & is_training])
        error_message = f"under {MIN_PATIENTS} training patients have this label; merge it with another, or remove it"
        file.raise_for_invalid_rows(row_mask & (not is_reportable(class_patient_count)), error_message)
    if is_list:
        return Multilabel(names), has_name[code]
    return Multiclass(names), has_name.argmax(axis=1)[code]


def build_class_table(
    file: LabelFile, entries: Sequence[list[str]], row_counts: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the class names and a (unique values, classes) mask. Case variants merge into the most frequent."""
    counts: Counter[str] = Counter()
    for names, count in zip(entries, row_counts.tolist(), strict=True):
        counts.update(dict.fromkeys(names, count))
    canonical_names = {name.casefold(): name for name, count in reversed(counts.most_common()) if count}
    require(canonical_names, f"{file.table.path}: every label is empty")
    error_message = f"has {len(canonical_names):,} different labels, over the limit of {MAX_CLASSES}; merge some"
    require(len(canonical_names) <= MAX_CLASSES, f"{file.table.path} {error_message}")
    # Sort integer names by length first, so that class 10 follows class 9.
    keys = sorted(canonical_names, key=lambda key: (len(key) if key.isdigit() else np.inf, key))
    has_name = np.array([[key in map(str.casefold, names) for key in keys] for names in entries])
    return tuple(canonical_names[key] for key in keys), has_name


def require_two_classes(file: LabelFile, training_labels: np.ndarray) -> None:
    if not (training_labels != training_labels[:1]).any():
        error_message = "from here on, the training split's labels are all of a single class; a task needs at least two"
        file.raise_for_invalid_rows(np.ones(len(file.rows), bool), error_message)

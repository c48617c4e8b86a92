"""The adapter for MIMIC-III and for MIMIC-IV 2.x and 3.x, as distributed by PhysioNet.

Both use the cohort, outcomes and event-to-stay rules of the MIMIC-III benchmark (Harutyunyan et al., 2019).
Treatments, which the benchmark lacks, are read by a mapping.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.adapters.base import EventSource, SourceData, StayWindows, coalesce_values, compute_hours_between
from efficare.adapters.config import BuildConfig
from efficare.adapters.mapping.events import EventTables
from efficare.adapters.mapping.schema import read_builtin_mapping
from efficare.adapters.outcomes import group_phenotypes_by
from efficare.data import benchmark as variables
from efficare.data.alignment import RawEvents
from efficare.data.events import AGE_CAP_YEARS, ITEM_SCHEMA
from efficare.data.generic_schema import INCH, POUND
from efficare.data.row_status import RowStatus
from efficare.io.arrays import factorize_rows, fill_to_numpy, find_indices, to_microseconds
from efficare.io.columns import (
    FILTERED_ROWS_KEY,
    FLAG,
    INTEGER,
    NAME,
    NON_NULL_INTEGER,
    NON_NULL_TIME,
    NUMBER,
    TEXT,
    TIME,
    VALUE,
    VERBATIM,
)
from efficare.io.id_filter import IdFilter
from efficare.io.sources import find_table
from efficare.io.table import InputDirectory, Table
from efficare.io.text import PANDAS_NULLS, match_full_pattern
from efficare.utils.errors import require

ADULT_AGE = 18
IDS = {"subject_id": NON_NULL_INTEGER, "hadm_id": NON_NULL_INTEGER}
ADMISSIONS = IDS | dict.fromkeys(("admittime", "dischtime", "deathtime"), TIME)
ICU_STAYS = IDS | {
    "first_careunit": TEXT,
    "last_careunit": TEXT,
    "intime": NON_NULL_TIME,
    "outtime": TIME,
    "los": NUMBER,
}
PATIENTS = {"subject_id": NON_NULL_INTEGER, "gender": TEXT, "dod": TIME}
CODES = {"icd_code": TEXT, "icd_version": NON_NULL_INTEGER}
SOURCES = ["chart", "lab", "output"]
EVENTS = {
    **dict.fromkeys(("subject_id", "hadm_id", "itemid"), INTEGER),
    "charttime": TIME,
    "storetime": TIME,
    "value": VALUE,
    "valueuom": TEXT.as_optional(),
}
# item id -> (role, conversion factor to kilograms or centimetres)
BODY_MEASURES = {
    **dict.fromkeys((762, 763, 3580, 3693, 224639, 226512), ("weight", 1.0)),
    **dict.fromkeys((3581, 226531), ("weight", POUND)),
    3582: ("weight", POUND / 16),
    226730: ("height", 1.0),
    **dict.fromkeys((920, 1394, 226707), ("height", INCH)),
}


class Cohort(NamedTuple):
    stays: pd.DataFrame
    counts: dict[str, int]
    notes: dict[str, int]


def is_mimic3(path: Path) -> bool:
    return any(find_table(path, name) for name in ("ICUSTAYS", "CHARTEVENTS"))


def matches_format(path: Path) -> bool:
    return is_mimic3(path) or (path / "icu").is_dir() or (path / "hosp").is_dir()


def extract_source_data(config: BuildConfig) -> SourceData:
    directory = InputDirectory(config.input, config.dialect, published=True)
    return (extract_mimic3 if is_mimic3(config.input) else extract_mimic4)(directory, config.lookback_hours or 0)


def extract_mimic3(directory: InputDirectory, lookback_hours: float) -> SourceData:
    ward_columns = {"first_wardid": INTEGER, "last_wardid": INTEGER}
    stays = directory.open_table("ICUSTAYS", ICU_STAYS | ward_columns | {"icustay_id": NON_NULL_INTEGER})
    admissions = directory.open_table("ADMISSIONS", ADMISSIONS | {"ethnicity": TEXT.as_optional()})
    patients = directory.open_table("PATIENTS", PATIENTS | {"dob": TIME})
    diagnoses = directory.open_table("DIAGNOSES_ICD", {"hadm_id": INTEGER, "icd9_code": VERBATIM})
    dictionary = directory.open_table("D_ICD_DIAGNOSES", {"icd9_code": VERBATIM})
    chart = directory.open_table("CHARTEVENTS", EVENTS | {"icustay_id": INTEGER, "error": INTEGER})
    lab = directory.open_table("LABEVENTS", EVENTS | {"storetime": TIME.as_optional()})
    output = directory.open_table("OUTPUTEVENTS", EVENTS | {"icustay_id": INTEGER, "iserror": INTEGER})
    labels = read_item_labels(directory, "D_ITEMS")
    lab_labels = read_item_labels(directory, "D_LABITEMS")
    treatments = EventTables(directory, read_builtin_mapping("mimic3-treatments"))
    directory.unify_time_formats()

    cohort = select_cohort(
        directory.path,
        stays.read(unique="icustay_id").rename(columns={"icustay_id": "stay_id"}),
        admissions.read(unique="hadm_id"),
        patients.read(unique="subject_id"),
        diagnoses=diagnoses.read().rename(columns={"icd9_code": "code"}).assign(icd_version=9),
        dictionary=dictionary.read().rename(columns={"icd9_code": "code"}).assign(icd_version=9),
        compute_age=lambda stay: compute_hours_between(stay.dob, stay.intime) / (24 * 365),
    )
    converters = {
        chart: MimicEventConverter("chart", cohort.stays, labels, stay_column="icustay_id", error_column="error"),
        lab: MimicEventConverter("lab", cohort.stays, lab_labels, lookback_hours),
        output: MimicEventConverter("output", cohort.stays, labels, stay_column="icustay_id", error_column="iserror"),
    }
    return build_source_data("MIMIC-III", directory, cohort, converters, treatments, lookback_hours)


def extract_mimic4(directory: InputDirectory, lookback_hours: float) -> SourceData:
    stays = directory.open_table("icu/icustays", ICU_STAYS | {"stay_id": NON_NULL_INTEGER})
    admission_columns = ADMISSIONS | {"race": TEXT.as_optional(), "hospital_expire_flag": FLAG.as_optional()}
    admissions = directory.open_table("hosp/admissions", admission_columns)
    anchor_columns = dict.fromkeys(("anchor_age", "anchor_year"), NON_NULL_INTEGER)
    patients = directory.open_table("hosp/patients", PATIENTS | anchor_columns)
    diagnoses = directory.open_table("hosp/diagnoses_icd", CODES | {"hadm_id": INTEGER})
    dictionary = directory.open_table("hosp/d_icd_diagnoses", CODES)
    chart = directory.open_table("icu/chartevents", EVENTS | {"stay_id": INTEGER, "valuenum": VALUE})
    lab = directory.open_table("hosp/labevents", EVENTS | {"valuenum": VALUE})
    output = directory.open_table("icu/outputevents", EVENTS | {"stay_id": INTEGER})
    labels = read_item_labels(directory, "icu/d_items")
    lab_labels = read_item_labels(directory, "hosp/d_labitems")
    treatments = EventTables(directory, read_builtin_mapping("mimic4-treatments"))
    directory.unify_time_formats()

    cohort = select_cohort(
        directory.path,
        stays.read(unique="stay_id"),
        admissions.read(unique="hadm_id").rename(columns={"race": "ethnicity"}),
        patients.read(unique="subject_id"),
        diagnoses=diagnoses.read().rename(columns={"icd_code": "code"}),
        dictionary=dictionary.read().rename(columns={"icd_code": "code"}),
        compute_age=lambda stay: (stay.anchor_age + stay.intime.dt.year - stay.anchor_year).astype(float),
    )
    converters = {
        chart: MimicEventConverter("chart", cohort.stays, labels, stay_column="stay_id"),
        lab: MimicEventConverter("lab", cohort.stays, lab_labels, lookback_hours, needs_admission=False),
        output: MimicEventConverter("output", cohort.stays, labels, stay_column="stay_id"),
    }
    return build_source_data("MIMIC-IV", directory, cohort, converters, treatments, lookback_hours)


def read_item_labels(directory: InputDirectory, table: str) -> dict[int, str]:
    items = directory.open_table(table, {"itemid": NON_NULL_INTEGER, "label": NAME}).read()
    return dict(zip(items.itemid.tolist(), items.label.tolist(), strict=True))


def build_source_data(
    format_name: str,
    directory: InputDirectory,
    cohort: Cohort,
    converters: dict[Table, MimicEventConverter],
    treatments: EventTables,
    lookback_hours: float,
) -> SourceData:
    for file in (file for table in converters for file in table.files):
        file.id_filter = IdFilter("subject_id", cohort.stays.patient_id.unique())
    event_sources = [EventSource(table.path.name, table.split_chunks(), converters[table]) for table in converters]
    string_id_stays = cohort.stays.astype({"stay_id": str, "patient_id": str})
    return SourceData(
        format_name,
        cohort.stays,
        event_sources + treatments.build_event_sources(string_id_stays, lookback_hours, is_subset=True),
        directory.list_opened_paths(),
        cohort.counts,
        SOURCES,
        cohort.notes,
        skipped_tables=treatments.skipped_tables,
        has_shifted_dates=True,
    )


def select_cohort(
    path: Path,
    stays: pd.DataFrame,
    admissions: pd.DataFrame,
    patients: pd.DataFrame,
    diagnoses: pd.DataFrame,
    dictionary: pd.DataFrame,
    compute_age: Callable[[pd.DataFrame], pd.Series],
) -> Cohort:
    """Apply the benchmark's selection steps. `diagnoses` and `dictionary` have `code` and `icd_version`."""
    cohort_counts = {"all stays": len(stays)}
    stays = stays[(stays.first_careunit == stays.last_careunit) & (stays.first_careunit != "")]
    if "first_wardid" in stays:
        stays = stays[(stays.first_wardid == stays.last_wardid).fillna(False)]
    cohort_counts["without a transfer"] = len(stays)
    stays = stays.merge(admissions, on=["subject_id", "hadm_id"], how="inner")
    stays = stays.merge(patients, on="subject_id", how="inner")
    stays = stays[~stays.hadm_id.duplicated(keep=False)]
    cohort_counts["the only stay of its admission"] = len(stays)
    age = compute_age(stays)
    stays = stays.assign(age=age.mask(age < 0, AGE_CAP_YEARS).clip(upper=AGE_CAP_YEARS))
    stays = stays[stays.age >= ADULT_AGE].sort_values(["subject_id", "intime", "outtime"]).reset_index(drop=True)
    cohort_counts["adult"] = len(stays)

    diagnoses = diagnoses[diagnoses.hadm_id.isin(stays.hadm_id)]
    known_diagnoses = diagnoses.merge(dictionary[dictionary.code != ""].drop_duplicates(), on=["code", "icd_version"])
    phenotypes, notes = group_phenotypes_by("hadm_id", known_diagnoses)
    notes["diagnoses_not_in_the_dictionary"] = len(diagnoses) - len(known_diagnoses)
    excluded = stays.los.isna() | ~stays.hadm_id.isin(phenotypes.index)
    cohort_counts["with a length and a known diagnosis"] = int((~excluded).sum())
    steps = ", ".join(f"{step}: {stay_count}" for step, stay_count in cohort_counts.items())
    message = f"{path}: the cohort is empty ({steps}); check the tables of the first step with 0"
    require(all(cohort_counts.values()), message)
    episode = stays.groupby("subject_id").cumcount() + 1
    died = stays.dod.between(stays.admittime, stays.dischtime)
    died |= stays.deathtime.between(stays.admittime, stays.dischtime)
    if "hospital_expire_flag" in stays:
        # MIMIC-IV flags some deaths without a time of death. These are assigned the hospital discharge time.
        flagged = stays.hospital_expire_flag.fillna(False).astype(bool)
        lacks_death_time = flagged & stays.deathtime.isna()
        stays["deathtime"] = stays.deathtime.mask(lacks_death_time, stays.dischtime)
        notes["deaths_without_a_time_placed_at_hospital_discharge"] = int((lacks_death_time & ~excluded).sum())
        died |= flagged
    canonical = pd.DataFrame(
        {
            "stay_id": stays.stay_id.astype(np.int64),
            "patient_id": stays.subject_id.astype(np.int64),
            "hadm_id": stays.hadm_id.astype(np.int64),
            "name": stays.subject_id.astype(str) + "_episode" + episode.astype(str) + "_timeseries.csv",
            "admitted_at": stays.intime,
            "discharged_at": stays.outtime,
            "hours": stays.los * 24,
            "first_event_hour": np.nan,
            "age": stays.age,
            "sex": stays.gender.where(stays.gender.isin(["F", "M"])),
            "ethnicity": stays.ethnicity.where(stays.ethnicity != ""),
            "mortality": died.astype(float),
            "death_hour": compute_hours_between(stays.intime, stays.deathtime).fillna(np.inf),
            "phenotypes": phenotypes.reindex(stays.hadm_id).to_numpy(),
            "excluded": excluded.to_numpy(bool),
        }
    )
    return Cohort(canonical, cohort_counts, notes)


class MimicEventConverter:
    """Converts a block of one source to canonical events. `stay_column` and `error_column` vary by table."""

    def __init__(
        self,
        source: str,
        stays: pd.DataFrame,
        labels: Mapping[int, str],
        lookback_hours: float = 0,
        *,
        stay_column: str | None = None,
        error_column: str | None = None,
        needs_admission: bool = True,
    ) -> None:
        self.source = source
        self.stay_column = stay_column
        self.error_column = error_column
        self.needs_admission = needs_admission
        start = stays.admitted_at - pd.Timedelta(hours=lookback_hours)
        self.windows = StayWindows(stays.patient_id, start, stays.discharged_at)
        self.admission_ids = pa.array(stays.hadm_id.to_numpy())
        self.stay_ids = stays.stay_id.to_numpy()
        self.known_item_ids = pa.array(list(labels), pa.int64())
        self.labels = pa.array([label or None for label in labels.values()], pa.string())

    def __call__(self, block: pa.RecordBatch) -> RawEvents:
        charted = to_microseconds(block["charttime"])
        patient = find_indices(block["subject_id"], self.windows.patient_ids)
        status, linked_stay = self.link_rows_to_stays(block, patient)
        item, (item_id, unit) = factorize_rows(pa.array(fill_to_numpy(block["itemid"], 0)), block["valueuom"])
        value = block["value"]
        if "valuenum" in block.schema.names:
            value = coalesce_values(value, block["valuenum"])
        valid_patient = np.where(status == RowStatus.KEPT, patient, -1)
        flags = block[self.error_column] if self.error_column else pa.nulls(len(block), pa.int64())
        return RawEvents(
            status=status,
            charted=charted,
            stored=to_microseconds(block["storetime"]),
            item=item,
            value=value,
            flagged=fill_to_numpy(flags, 0) != 0,
            qualifies=find_qualifying_rows(item_id.to_numpy(), item, value),
            items=self.build_item_table(item_id, unit),
            filtered_row_count=int(block.schema.metadata.get(FILTERED_ROWS_KEY, 0)),
            pairs=self.windows.find_row_stay_pairs(valid_patient, charted, linked_stay),
        )

    def link_rows_to_stays(self, block: pa.RecordBatch, patient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's status and its admission's stay index. Later rules take precedence, as in the benchmark."""
        linked_stay = find_indices(block["hadm_id"], self.admission_ids)
        status = np.zeros(len(block), np.int8)
        for column, reason in (("itemid", RowStatus.NO_NAME), ("charttime", RowStatus.NO_TIME)):
            if block[column].null_count:
                status[np.asarray(block[column].is_null())] = reason
        if self.stay_column:
            row_stay_ids = fill_to_numpy(block[self.stay_column], -1)
            is_other_stay = (row_stay_ids != -1) & (row_stay_ids != self.stay_ids[linked_stay])
            status[is_other_stay] = RowStatus.NAMES_ANOTHER_ICU_STAY
        has_admission = np.asarray(block["hadm_id"].is_valid())
        is_outside_cohort = (linked_stay < 0) | (self.windows.patient_index_by_stay[linked_stay] != patient)
        status[has_admission & is_outside_cohort] = RowStatus.ADMISSION_NOT_IN_THE_COHORT
        if self.needs_admission:
            status[~has_admission] = RowStatus.NO_ADMISSION_ID
        status[patient < 0] = RowStatus.PATIENT_NOT_IN_THE_COHORT
        return status, linked_stay

    def build_item_table(self, item_id: pa.Array, unit: pa.Array) -> pa.Table:
        key = item_id.cast(pa.string())
        label = self.labels.take(pc.index_in(item_id, self.known_item_ids))
        measure = pc.index_in(item_id, pa.array(list(BODY_MEASURES)))
        role, factor = (pa.array(column).take(measure) for column in zip(*BODY_MEASURES.values(), strict=True))
        name = pc.coalesce(label, pc.binary_join_element_wise("Item", key, " "))
        return pa.table([pa.repeat(self.source, len(key)), key, name, unit, role, factor], ITEM_SCHEMA)


def find_qualifying_rows(item_ids: np.ndarray, item: np.ndarray, value: pa.DictionaryArray) -> np.ndarray:
    """Return a mask of the rows that count as one of the benchmark's 17 variables. Values must match exactly."""
    unique_strings = value.dictionary
    rules = [
        (variables.ANY_VALUE_ITEMS, pc.invert(pc.is_in(unique_strings, PANDAS_NULLS))),
        (variables.DECIMAL_ONLY_ITEMS, match_full_pattern(unique_strings, r"\d+\.?\d*|\.\d+")),
        (variables.CAPILLARY_REFILL, pc.is_in(unique_strings, pa.array(variables.CAPILLARY_REFILL_VALUES))),
    ]
    required_rule_bits = np.zeros(len(item_ids), np.uint8)
    satisfied_rule_bits = np.zeros(len(unique_strings), np.uint8)
    for bit, (items, accepted) in enumerate(rules):
        required_rule_bits[np.isin(item_ids, items)] |= 1 << bit
        satisfied_rule_bits[np.asarray(accepted)] |= 1 << bit
    return required_rule_bits[item] & satisfied_rule_bits[value.indices.to_numpy()] != 0

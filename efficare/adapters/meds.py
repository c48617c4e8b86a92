"""The adapter for MEDS. The standard has no stays, so they are derived from admission and discharge codes."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.adapters.base import EventSource, SourceData, StayWindows, coalesce_values, compute_hours_between
from efficare.adapters.config import BuildConfig, MedsConfig
from efficare.adapters.outcomes import (
    estimate_death_times,
    find_death_day_ends,
    group_phenotypes_by,
    normalize_icd_codes,
)
from efficare.data.alignment import RawEvents
from efficare.data.events import AGE_CAP_YEARS, ITEM_SCHEMA, MAX_STAY_HOURS
from efficare.data.generic_schema import SEXES
from efficare.data.row_status import RowStatus
from efficare.data.validation import check_unread_codes, enforce_checks
from efficare.io.arrays import MISSING_TIME, find_indices, to_microseconds
from efficare.io.columns import DAY_END, NAME, NON_NULL_INTEGER, TIME, VALUE, VERBATIM
from efficare.io.sources import find_table
from efficare.io.table import InputDirectory, Table
from efficare.io.timestamps import local_to_utc, utc_to_local
from efficare.utils.errors import require
from efficare.utils.workers import get_cpu_count, map_in_threads

BIRTH = "MEDS_BIRTH"
DEATH = "MEDS_DEATH"
DIAGNOSIS = "DIAGNOSIS//"
SEX = ("GENDER//", "SEX//")
BILLING = (DIAGNOSIS, "DRG//", "HCPCS//", "PROCEDURE//ICD//")
KEYS = {"subject_id": NON_NULL_INTEGER, "time": TIME, "code": NAME}
VALUES = {"numeric_value": VALUE.as_optional(), "text_value": VERBATIM.as_optional(), "day_end": DAY_END}
# Matches a death given as the discharge destination, such as HOSPITAL_DISCHARGE//DIED.
DEATH_DESTINATION_PATTERN = r"(?i)//(?:died|dead|death|deceased|expired)\b"
# MIMIC-IV's chart rows. Conversions before 0.4 write them as LAB//, with item ids from 220000.
CHART_CODE_PATTERN = r"^ICU_CHART//|^LAB//2[2-9]\d{4}(//|$)"
# These codes are timestamped when they became available rather than at the blood draw, so no lab delay applies.
UNDELAYED_LABS = ("LAB//RESULT//", "LAB//SPECIMEN_COLLECTED//")


def matches_format(path: Path) -> bool:
    return (path / "data").is_dir() and ((path / "metadata").is_dir() or any((path / "data").rglob("*.parquet")))


def extract_source_data(config: BuildConfig) -> SourceData:
    directory = InputDirectory(config.input, config.dialect, published=True)
    meds_config = config.meds
    data = directory.open_table("data", KEYS | VALUES)
    outcome_codes = (DEATH, meds_config.meds_discharge, meds_config.meds_hospital_discharge)
    stay_codes = (BIRTH, *SEX, DIAGNOSIS, meds_config.meds_admission, *outcome_codes)
    is_read = partial(match_prefixes, prefixes=(*stay_codes, *BILLING, *meds_config.meds_inputs))
    stay_events, unread_counts, row_count = scan_codes(Table(data.path, KEYS, config.dialect), stay_codes, is_read)
    stays = find_stays(stay_events, meds_config)
    require(len(stays), f"{data.path} has no code that starts with {meds_config.meds_admission}; set --meds-admission")
    accepted_checks = {}
    if meds_config.meds_inputs == MedsConfig.meds_inputs:  # a custom --meds-inputs omits codes intentionally
        violations = check_unread_codes(unread_counts, row_count, "list the codes to read in --meds-inputs")
        accepted_checks = enforce_checks(violations, config.accept)
    deaths = find_first_deaths(stay_events, meds_config)
    stays = add_demographics(stays, stay_events).merge(deaths, on="patient_id", how="left")
    stays, notes = add_mortality_labels(stays, len(deaths) > 0, config.dialect.timezone, data.has_utc_offsets())
    stays, diagnosis_counts = add_phenotype_labels(stays, stay_events)

    names = pd.DataFrame({"code": [], "description": []})
    if find_table(config.input / "metadata", "codes"):
        names = directory.open_table("metadata/codes", {"code": NAME, "description": NAME.as_optional()}).read()
    names = names[names.description != ""]
    descriptions = pa.table({column: pa.array(names[column].tolist(), pa.string()) for column in names})
    lookback = pd.Timedelta(hours=config.lookback_hours or 0)
    windows = StayWindows(stays.patient_id, stays.admitted_at - lookback, stays.observed_until)
    convert_block = partial(to_events, windows, descriptions, meds_config.meds_inputs, (*outcome_codes, *BILLING))
    return SourceData(
        "MEDS",
        stays,
        [EventSource("data", data.split_chunks(), convert_block)],
        directory.list_opened_paths(),
        {"all stays": len(stays)},
        notes=notes | diagnosis_counts,
        splits=find_table(config.input / "metadata", "subject_splits"),
        format_options=asdict(meds_config) | {"times_have_offsets": data.has_utc_offsets()},
        accepted_checks=accepted_checks,
    )


def match_prefixes(codes: pa.Array, prefixes: tuple[str, ...]) -> np.ndarray:
    is_match = np.zeros(len(codes), bool)
    for prefix in prefixes:
        is_match |= np.asarray(pc.starts_with(codes, prefix))
    return is_match


def scan_codes(
    table: Table, prefixes: tuple[str, ...], is_read: Callable[[pa.Array], np.ndarray]
) -> tuple[pd.DataFrame, pd.Series, int]:
    """Return the rows matching `prefixes` sorted by time, unread row counts by code prefix, and the total row count."""

    def scan_block(block: pa.RecordBatch) -> tuple[pd.DataFrame, pd.Series, int]:
        codes = block["code"].dictionary
        code_index = block["code"].indices.to_numpy()
        rows = block.filter(match_prefixes(codes, prefixes)[code_index])
        stay_events = {"patient_id": rows["subject_id"], "time": rows["time"], "code": rows["code"].dictionary_decode()}
        prefix = pc.replace_substring_regex(codes, "(?s)//.*", "//").to_pandas()
        unread_counts = pd.Series(np.bincount(code_index, minlength=len(codes)) * ~is_read(codes)).groupby(prefix).sum()
        return pa.table(stay_events).to_pandas(), unread_counts, block.num_rows

    parts = map_in_threads(lambda block: scan_block(block.read()), table.iter_blocks(), get_cpu_count())
    stay_events, unread_counts, row_counts = zip(*parts, strict=True)
    return (
        pd.concat(stay_events).drop_duplicates().sort_values("time", kind="stable"),
        pd.concat(unread_counts).groupby(level=0).sum(),
        sum(row_counts),
    )


def select_event_times(stay_events: pd.DataFrame, prefix: str, time_column: str) -> pd.DataFrame:
    matches = stay_events.loc[stay_events.code.str.startswith(prefix), ["patient_id", "time"]]
    return matches.dropna().drop_duplicates().rename(columns={"time": time_column})


def find_stays(stay_events: pd.DataFrame, config: MedsConfig) -> pd.DataFrame:
    """Derive the stays. One without a discharge is observed until the next admission or the hospital discharge."""
    stays = select_event_times(stay_events, config.meds_admission, "admitted_at")
    end_prefixes = {
        "discharged_at": config.meds_discharge,
        "left_hospital": config.meds_hospital_discharge,
        "readmitted": config.meds_admission,
    }
    join_next = partial(pd.merge_asof, by="patient_id", direction="forward", allow_exact_matches=False)
    for name, prefix in end_prefixes.items():
        stays = join_next(stays, select_event_times(stay_events, prefix, name), left_on="admitted_at", right_on=name)
    stays["discharged_at"] = stays.discharged_at.mask(stays.discharged_at > stays.readmitted)
    next_boundary = stays[["readmitted", "left_hospital"]].min(axis=1)
    latest_end = stays.admitted_at + pd.Timedelta(hours=MAX_STAY_HOURS)
    return stays.assign(
        stay_id=stays.patient_id.astype(str) + "_" + (stays.groupby("patient_id").cumcount() + 1).astype(str),
        hours=compute_hours_between(stays.admitted_at, stays.discharged_at),
        observed_until=stays.discharged_at.fillna(next_boundary).fillna(latest_end),
    )


def find_first_deaths(stay_events: pd.DataFrame, config: MedsConfig) -> pd.DataFrame:
    """Return each patient's first death time. Some conversions record a death only as a discharge destination."""
    codes = stay_events.code.str
    is_discharge = codes.startswith((config.meds_discharge, config.meds_hospital_discharge))
    deaths = stay_events[codes.startswith(DEATH) | (is_discharge & codes.contains(DEATH_DESTINATION_PATTERN))]
    return select_event_times(deaths, "", "died").drop_duplicates("patient_id")


def add_demographics(stays: pd.DataFrame, stay_events: pd.DataFrame) -> pd.DataFrame:
    births = select_event_times(stay_events, BIRTH, "born").drop_duplicates("patient_id")
    stays = stays.merge(births, on="patient_id", how="left")
    sex_codes = stay_events[stay_events.code.str.startswith(SEX)].groupby("patient_id").code.first()
    sex = sex_codes.str.replace(r".*//", "", regex=True)
    age = compute_hours_between(stays.born, stays.admitted_at) / (24 * 365)
    return stays.assign(age=age.clip(0, AGE_CAP_YEARS), sex=stays.patient_id.map(sex.str.lower().map(SEXES)))


def floor_to_local_day(times: pd.Series, timezone: str | None) -> pd.Series:
    """Return the local midnight at or before each time."""
    local = utc_to_local(pa.array(times, pa.timestamp("us")), timezone)
    return local_to_utc(pc.floor_temporal(local, unit="day"), timezone).to_pandas().set_axis(times.index)


def add_mortality_labels(
    stays: pd.DataFrame, has_death_records: bool, timezone: str | None, has_offsets: bool
) -> tuple[pd.DataFrame, dict[str, int]]:
    notes = {}
    if stays.left_hospital.isna().all():
        stays = stays.assign(left_hospital=stays.discharged_at)
        notes["stays_whose_deaths_count_only_in_the_unit"] = len(stays)
    hospital_discharge = stays.left_hospital
    # Some conversions have only the date of death, and timestamp it at the start or end of that day.
    died = floor_to_local_day(stays.died, timezone) <= hospital_discharge.fillna(stays.observed_until)
    is_known = (died | hospital_discharge.notna()) & has_death_records
    day_end = find_death_day_ends(stays.died, hospital_discharge, timezone, has_offsets)
    died_at = estimate_death_times(stays.died, day_end, stays.discharged_at, hospital_discharge)
    died_at = died_at.mask(stays.died > hospital_discharge, hospital_discharge)
    death_hour = compute_hours_between(stays.admitted_at, died_at).where(died, np.inf)
    return stays.assign(mortality=died.astype(float).where(is_known), death_hour=death_hour.where(is_known)), notes


def add_phenotype_labels(stays: pd.DataFrame, stay_events: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
    parts = stay_events.code.str.extract(rf"^{DIAGNOSIS}ICD//(?P<icd_version>9|10)(?:CM)?//(?P<code>.+)$")
    rows = stay_events.assign(icd_version=parts.icd_version.values, code=parts.code.values).dropna()
    rows = rows.merge(stays[["patient_id", "stay_id", "admitted_at", "left_hospital"]], on="patient_id")
    rows = rows[rows.time.between(rows.admitted_at, rows.left_hospital)].astype({"icd_version": int})
    phenotypes, match_counts = group_phenotypes_by("stay_id", rows.assign(code=normalize_icd_codes(rows.code)))
    lacks_version = stay_events.code.str.startswith(DIAGNOSIS) & parts.code.isna()
    notes = {"diagnoses_without_an_icd_version": int(lacks_version.sum())} | match_counts
    return stays.assign(phenotypes=phenotypes.reindex(stays.stay_id).to_numpy()), notes


def to_events(
    windows: StayWindows,
    descriptions: pa.Table,
    input_prefixes: tuple[str, ...],
    excluded_prefixes: tuple[str, ...],
    block: pa.RecordBatch,
) -> RawEvents:
    codes = block["code"].dictionary
    item = block["code"].indices.to_numpy()
    patient = find_indices(block["subject_id"], windows.patient_ids)
    charted = to_microseconds(block["time"])
    is_input = match_prefixes(codes, input_prefixes) & ~match_prefixes(codes, excluded_prefixes)
    status = np.select(
        [~is_input[item], patient < 0, charted == MISSING_TIME],
        [RowStatus.NOT_AN_ALLOWED_CODE, RowStatus.PATIENT_NOT_IN_THE_COHORT, RowStatus.NO_TIME],
    ).astype(np.int8)
    has_parts = pc.match_substring(codes, "//")
    source = pc.if_else(has_parts, pc.utf8_lower(pc.replace_substring_regex(codes, "(?s)//.*", "")), "other")
    source = pc.if_else(pc.match_substring_regex(codes, CHART_CODE_PATTERN), "chart", source)
    name = pc.coalesce(descriptions["description"].take(pc.index_in(codes, descriptions["code"])), codes)
    nulls = pa.nulls(len(codes))
    return RawEvents(
        status=status,
        pairs=windows.find_row_stay_pairs(np.where(status == RowStatus.KEPT, patient, -1), charted),
        charted=charted,
        day_end=to_microseconds(block["day_end"]),
        has_draw_time=~match_prefixes(codes, UNDELAYED_LABS)[item],
        item=item,
        items=pa.table([source, codes, name, pa.repeat("", len(codes)), nulls, nulls], schema=ITEM_SCHEMA),
        value=coalesce_values(block["numeric_value"], block["text_value"]),
    )

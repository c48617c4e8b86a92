"""The adapter for tables described by a user-defined or built-in mapping."""

from collections.abc import Callable
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.adapters.base import SourceData, compute_hours_between
from efficare.adapters.config import BuildConfig
from efficare.adapters.mapping.events import EventTables
from efficare.adapters.mapping.fields import ColumnAccessor
from efficare.adapters.mapping.reader import OpenSection, open_sections, read_text_columns
from efficare.adapters.mapping.schema import BUILTIN_MAPPING_DIRECTORY, FORMATS, check_mapping_consistency, read_mapping
from efficare.adapters.mapping.sections import JOIN_KEYS, ScoreSection, StaySection
from efficare.adapters.outcomes import add_phenotype_labels, build_canonical_stays, cast_integer_ids
from efficare.data.events import parse_floats
from efficare.data.validation import check_references, enforce_checks
from efficare.io.arrays import MISSING_TIME
from efficare.io.dialect import CellError
from efficare.io.numbers import parse_ages, parse_booleans
from efficare.io.sources import find_table
from efficare.io.table import InputDirectory, Table
from efficare.io.text import replace_null_markers, to_verbatim_strings
from efficare.utils.errors import InputError, require

HOURS_PER_YEAR = 24 * 365.25


def find_builtin_mapping(path: Path) -> Path | None:
    """Return the built-in mapping whose stays table and at least one other table exist in `path`, or None."""
    for name in get_args(FORMATS):
        mapping_path = BUILTIN_MAPPING_DIRECTORY / f"{name}.toml"
        mapping = read_mapping(mapping_path)
        tables = {section.table for section in mapping.events.values()}
        stays = mapping.stays.table if mapping.stays else ""
        if find_table(path, stays) and any(find_table(path, table) for table in tables - {stays}):
            return mapping_path
    return None


def matches_format(path: Path) -> bool:
    return find_builtin_mapping(path) is not None


def extract_source_data(config: BuildConfig) -> SourceData:
    path = config.mapping or find_builtin_mapping(config.input) or Path()
    mapping = read_mapping(path)
    if mapping.stays is None:
        raise InputError(f"{path} has no [stays]; add it, and name the table with a row for each stay")
    require(mapping.events, f"{path} has no [events.NAME]; add one for each table to read")
    check_mapping_consistency(mapping, mapping.stays)

    directory = InputDirectory(config.input, config.dialect)
    stays_table = OpenSection(directory, mapping.stays)
    events = EventTables(directory, mapping)
    require(events.open_sections, f"{config.input} has none of the mapping's event tables; check --input")
    diagnoses = open_sections(directory, {"codes": mapping.diagnoses}).get("codes") if mapping.diagnoses else None
    skipped_diagnoses = [mapping.diagnoses.table] if mapping.diagnoses and not diagnoses else []
    scores = open_sections(directory, mapping.scores)
    directory.unify_time_formats()

    rows, cohort_counts = read_stays(stays_table)
    has_dates, is_published = mapping.stays.admitted_at is not None, mapping.stays.published
    stays, notes, accepted_checks = build_canonical_stays(rows, stays_table.table, config, has_dates, is_published)
    notes |= {f"stays_not_found_in_{table}": count for table, count in stays_table.count_unmatched_keys().items()}
    if diagnoses:
        code_rows = diagnoses.read_text_fields()
        join_key = diagnoses.section.join_key
        if not diagnoses.section.published:
            violations = check_references(code_rows[join_key], stays[join_key], diagnoses.table.locate_first_row)
            accepted_checks |= enforce_checks(violations, config.accept)
        stays, match_counts = add_phenotype_labels(stays, code_rows, join_key, diagnoses.table)
        notes |= match_counts
    lookback_hours = mapping.lookback_hours if config.lookback_hours is None else config.lookback_hours
    event_sources = events.build_event_sources(stays, lookback_hours, is_subset=mapping.stays.has_filter)
    score_columns = {name: stays.stay_id.map(read_score(opened)) for name, opened in scores.items()}
    stays = cast_integer_ids(stays)
    return SourceData(
        mapping.name,
        stays,
        event_sources,
        directory.list_opened_paths(),
        cohort_counts,
        notes=notes,
        format_options={"times_have_offsets": stays_table.table.has_utc_offsets()},
        lookback_hours=mapping.lookback_hours,
        lookback_without_limit=mapping.lookback_without_limit,
        skipped_tables=events.skipped_tables + skipped_diagnoses,
        scores=pd.DataFrame({"stay_id": stays.stay_id, **score_columns}) if scores else None,
        score_scopes={name: opened.section.get_scope() for name, opened in scores.items()},
        item_rules=events.list_item_rules(),
        accepted_checks=accepted_checks,
    )


def read_stays(open_section: OpenSection[StaySection]) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the stays in the generic `stays` schema, indexed by row number in the file, and the cohort counts."""
    section = open_section.section
    table = open_section.table
    blocks = [extract_stay_rows(section, accessor) for accessor in open_section.iter_blocks()]
    rows = pd.concat(blocks, ignore_index=True)
    cohort_counts = {"all stays": len(rows)}
    if section.has_filter:
        rows = rows[rows.passes]
        cohort_counts = {"all rows": cohort_counts["all stays"], "that pass the mapping's filter": len(rows)}
    require(len(rows), f"{table.path} has no rows that pass the mapping's filter, so the cohort is empty; check it")
    for name in (name for name in JOIN_KEYS if name in section.fields):
        table.raise_for_invalid_rows(rows[name] == "", f"{name} is empty; fill it in, or remove the row")
    table.raise_for_invalid_rows(rows.admitted_at.isna(), "admitted_at is empty; fill it in, or remove the row")
    age = convert_stay_column(rows, "age", parse_ages, table).astype(float)
    rows = rows.assign(
        age=age.fillna(compute_hours_between(rows.born_at, rows.admitted_at) / HOURS_PER_YEAR),
        died_in_hospital=convert_stay_column(rows, "died_in_hospital", parse_booleans, table).astype("boolean"),
    )
    if section.join_within_minutes is not None:
        rows = merge_adjacent_rows(rows, pd.Timedelta(minutes=section.join_within_minutes))
        cohort_counts["with adjacent rows joined"] = len(rows)
    if section.stay_id is None:
        stay_number = rows.sort_values("admitted_at", kind="stable").groupby("visit_id").cumcount() + 1
        rows["stay_id"] = rows.visit_id + "_" + stay_number.astype(str)
    return rows, cohort_counts


def extract_stay_rows(section: StaySection, accessor: ColumnAccessor) -> pd.DataFrame:
    """Return a block's stay fields. Unmapped fields are empty, and `admitted_at` defaults to the Unix epoch."""
    admitted = np.zeros(accessor.row_count, np.int64)
    if section.admitted_at:
        admitted = section.admitted_at.read_time(accessor, admitted)
    missing = np.full(accessor.row_count, MISSING_TIME)
    times = {"admitted_at": admitted}
    for name in ("discharged_at", "died_at", "born_at", "hospital_discharged_at"):
        field = getattr(section, name)
        times[name] = field.read_time(accessor, admitted) if field else missing
    times["death_day_end"] = section.died_at.read_day_end(accessor, admitted) if section.died_at else missing
    blanks = dict.fromkeys((*JOIN_KEYS, "site", "age", "died_in_hospital", "sex", "ethnicity"), "")
    timestamps = {name: time.view("M8[us]") for name, time in times.items()}
    return pd.DataFrame({**blanks, **read_text_columns(section, accessor), **timestamps})


def convert_stay_column(
    rows: pd.DataFrame, name: str, convert: Callable[[pa.Array], pa.Array], table: Table
) -> pd.Series:
    try:
        return convert(to_verbatim_strings(pa.array(rows[name].tolist(), pa.string()))).to_pandas().set_axis(rows.index)
    except CellError as error:
        message = f"{name} {error}, or give its meaning under `values` in the mapping"
        table.raise_for_invalid_rows(pd.Series(True, rows.index[[error.row]]), message)
        raise


def merge_adjacent_rows(rows: pd.DataFrame, gap: pd.Timedelta) -> pd.DataFrame:
    """Merge a visit's rows at most `gap` apart into one stay, with the first row's attributes and any row's death."""
    rows = rows.sort_values(["visit_id", "admitted_at"], kind="stable")
    previous_discharge = rows.discharged_at.groupby(rows.visit_id).cummax().groupby(rows.visit_id).shift()
    # A row without a discharge time ends at the start of the visit's next row.
    is_continuation = rows.visit_id.duplicated() & ~(rows.admitted_at > previous_discharge + gap)
    stay_number = (~is_continuation).cumsum()
    is_open = rows.discharged_at.isna().groupby(stay_number).transform("last")
    rows = rows.assign(
        discharged_at=rows.discharged_at.groupby(stay_number).transform("max").mask(is_open),
        died_at=rows.died_at.groupby(stay_number).transform("min"),
        death_day_end=rows.death_day_end.groupby(stay_number).transform("min"),
        died_in_hospital=rows.died_in_hospital.groupby(stay_number).transform("max"),
    )
    return rows[~is_continuation]


def read_score(open_section: OpenSection[ScoreSection]) -> pd.Series:
    """Return the score's values, indexed by `stay_id`."""
    rows = open_section.read_text_fields()
    reject_rows = open_section.table.raise_for_invalid_rows
    strings = replace_null_markers(pa.array(rows.value.tolist(), pa.string()))
    rows = rows.assign(value=parse_floats(strings))[np.asarray(strings.is_valid())]
    reject_rows(rows.value.isna(), "the score is not a number; correct it, or filter it out in the mapping")
    rows = rows.drop_duplicates(["stay_id", "value"])
    reject_rows(rows.stay_id.duplicated(), "the stay has more than one score; choose one with `where`")
    return rows.set_index("stay_id").value

"""The adapter for the generic `stays`, `events` and `diagnoses` tables."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from efficare.adapters.base import EventSource, SourceData
from efficare.adapters.config import BuildConfig
from efficare.adapters.outcomes import add_phenotype_labels, build_canonical_stays, cast_integer_ids
from efficare.data.generic_schema import EVENT_COLUMNS, STAY_COLUMNS, parse_event_block
from efficare.data.ids import IdIndex
from efficare.data.validation import check_references, enforce_checks
from efficare.io.columns import DAY_END, FLAG, ID, NON_NULL_ID, TEXT, TIME
from efficare.io.sources import find_table
from efficare.io.table import InputDirectory
from efficare.utils.errors import require

STAYS = STAY_COLUMNS | {
    "patient_id": NON_NULL_ID,
    "died_at": TIME.as_optional(),
    "death_day_end": replace(DAY_END, derived_from="died_at"),
    "hospital_discharged_at": TIME.as_optional(),
    "died_in_hospital": FLAG.as_optional(),
    "ethnicity": TEXT.as_optional(),
    "site": ID.as_optional(),
}
DIAGNOSES = {"stay_id": NON_NULL_ID, "code": TEXT, "icd_version": ID}


def matches_format(path: Path) -> bool:
    return any(find_table(path, name) for name in ("stays", "events"))


def extract_source_data(config: BuildConfig) -> SourceData:
    directory = InputDirectory(config.input, config.dialect)
    stays_table = directory.open_table("stays", STAYS)
    events = directory.open_table("events", EVENT_COLUMNS)
    has_items = events.has_column("name") or events.has_column("item")
    require(has_items, f"{events.path} has no column name; add it, or correct the header")
    diagnoses = directory.open_table("diagnoses", DIAGNOSES) if find_table(config.input, "diagnoses") else None
    directory.unify_time_formats()

    rows = stays_table.read()
    require(len(rows), f"{stays_table.path} has no rows, so the cohort is empty; add the stays")
    stays, notes, accepted_checks = build_canonical_stays(rows, stays_table, config)
    if diagnoses:
        codes = diagnoses.read()
        violations = check_references(codes.stay_id, stays.stay_id, diagnoses.locate_first_row)
        accepted_checks |= enforce_checks(violations, config.accept)
        stays, match_counts = add_phenotype_labels(stays, codes, "stay_id", diagnoses)
        notes |= match_counts
    has_event_ids = events.has_column("event_id")
    event_source = EventSource(
        events.path.name,
        events.split_chunks(),
        partial(parse_event_block, IdIndex(pa.array(stays.stay_id.tolist())), has_event_ids),
        has_event_ids,
        is_user_export=True,
        drops_duplicates=True,
        has_clock_times=True,
    )
    return SourceData(
        "plain tables",
        cast_integer_ids(stays),
        [event_source],
        directory.list_opened_paths(),
        {"all stays": len(stays)},
        notes=notes,
        format_options={"times_have_offsets": stays_table.has_utc_offsets()},
        accepted_checks=accepted_checks,
    )

"""Validation of a user's export: checks for errors that span rows, and that would give an incorrect dataset.

Each check yields violations. `enforce_checks` stops the build on them, unless `--accept` names the check. Evidence
consists of counts, file positions and item names, never of a cell's content.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.data import quality_checks
from efficare.data.config import Check
from efficare.data.events import HOUR_MICROSECONDS
from efficare.data.generic_schema import SEXES
from efficare.data.ids import IdIndex
from efficare.data.manifest import RowCounts
from efficare.io.text import normalize_ids
from efficare.io.timestamps import TIME, utc_to_local
from efficare.utils.errors import require

Locate = Callable[[pd.Series], str]
"""Returns the file and line of the first row in a mask."""

MAX_EXACT_FLOAT = 2**53
# Ids are considered rounded if exact ids would pass the test with a probability below 2 ** -ROUNDING_EVIDENCE_BITS.
ROUNDING_EVIDENCE_BITS = 20
MAX_IDS_TESTED = 1000
MAX_AGE_YEARS = 125
UNKNOWN_SEX = r"u|unk\w*|un[bds]\w+|undifferentiated|o|other|x|d|divers\w*|non.?binary|inter\w*|inde\w+|not .*|\W*|none"
MAX_UNRECOGNIZED_SEX_FRACTION = 0.05
# Well under 1% of in-hospital deaths occur this long after ICU discharge, but about a quarter of registry deaths do.
LATE_DEATH = pd.Timedelta(days=90)
MAX_LATE_DEATH_FRACTION = 0.05
# A transfer between units is often recorded with a short overlap.
OVERLAP_TOLERANCE = pd.Timedelta(hours=1)
MAX_OVERLAP_FRACTION = 0.02
# A table of morning labs also has no afternoon rows, but does not fill the hours of the night.
MIN_TWELVE_HOUR_COVERAGE = 10
MAX_EMPTY_FRACTION = 1 / 3
# Entry errors put about one value in a thousand on the other scale.
MAX_MINORITY_SCALE_FRACTION = 0.01
MIN_MINORITY_SCALE_ROWS = 3
MIN_READ_FRACTION = 0.5
MAX_NAMES_LISTED = 8


class Violation(NamedTuple):
    check: Check
    evidence: str
    fix: str


def enforce_checks(violations: Iterable[Violation], accept: Collection[str]) -> dict[str, str]:
    """Raise one error for all checks that failed and are not in `accept`. Return the accepted checks' evidence."""
    first_violations: dict[str, Violation] = {}
    for violation in violations:
        first_violations.setdefault(violation.check, violation)
    messages = [
        f"the check {check} failed: {evidence}; {fix}, or pass --accept {check}"
        for check, evidence, fix in first_violations.values()
        if check not in accept
    ]
    require(not messages, ". Also, ".join(messages))
    return {check: violation.evidence for check, violation in first_violations.items()}


def check_stays(stays: pd.DataFrame, locate: Locate, timezone: str | None, has_dates: bool) -> Iterator[Violation]:
    """`stays` has the columns of the generic `stays` table, before ages are capped and sexes are mapped."""
    for column in ("patient_id", "stay_id"):
        yield from check_id_formats(stays[column], locate)
        yield from check_rounded_ids(stays[column], locate)
    yield from check_ages(stays, locate)
    yield from check_sexes(stays.sex, locate)
    yield from check_late_deaths(stays, locate)
    if has_dates:
        for column in ("admitted_at", "discharged_at"):
            hours = count_clock_hours(stays[column].dropna().to_numpy("datetime64[us]").view(np.int64), timezone)
            yield from check_clock(f"{column} of the stays", hours)
        is_overlapping = find_overlapping_stays(stays)
        if is_overlapping.mean() > MAX_OVERLAP_FRACTION:
            evidence = f"{is_overlapping.sum():,} of {len(stays):,} stays overlap another stay of the same patient"
            fix = "keep one row for each stay in the unit"
            yield Violation("overlapping-stays", f"{evidence} ({locate(is_overlapping)})", fix)


def check_id_formats(ids: pd.Series, locate: Locate) -> Iterator[Violation]:
    unique_ids = ids.drop_duplicates()
    normalized = normalize_ids(pa.array(unique_ids.tolist(), pa.string())).to_pandas().set_axis(unique_ids.index)
    if (is_variant := normalized.duplicated()).any():
        yield build_id_violation(f"{is_variant.sum():,} values of {ids.name} ({locate(is_variant)})")


def check_references(ids: pd.Series, known_ids: pd.Series, locate: Locate) -> Iterator[Violation]:
    """Check the ids by which a table that is held in memory refers to the stays."""
    index = IdIndex(pa.array(known_ids.tolist(), pa.string()))
    is_variant = pd.Series(index.is_variant(pa.array(ids.tolist(), pa.string())), ids.index)
    if is_variant.any():
        yield build_id_violation(f"{is_variant.sum():,} values of {ids.name} ({locate(is_variant)})")


def build_id_violation(subject: str) -> Violation:
    evidence = f"{subject} differ from another id only in letter case or leading zeros"
    return Violation("id-formats", evidence, "export ids as text, in one format")


def check_rounded_ids(ids: pd.Series, locate: Locate) -> Iterator[Violation]:
    """Detect integer ids above 2 ** 53 that all are float64 values, written either exactly or in shortest form."""
    numeric_ids = ids[ids.str.fullmatch(r"-?(\d{16,40}|\d(\.\d+)?[eE]\+?\d\d)")].drop_duplicates()
    numbers = numeric_ids[:MAX_IDS_TESTED].map(Decimal)
    numbers = numbers[[abs(number) > MAX_EXACT_FLOAT for number in numbers]]
    are_floats = all(number in (Decimal(float(number)), Decimal(repr(float(number)))) for number in numbers)
    # Two of the integers between adjacent floats pass that test: the exact and the shortest form.
    if are_floats and sum(math.log2(math.ulp(number) / 2) for number in numbers) >= ROUNDING_EVIDENCE_BITS:
        location = locate(pd.Series(True, numbers.index))
        evidence = f"the long values of {ids.name} ({location}) were rounded to float precision, which merges ids"
        yield Violation("rounded-ids", evidence, "export the column as text or as 64-bit integers")


def check_ages(stays: pd.DataFrame, locate: Locate) -> Iterator[Violation]:
    if "born_at" in stays and (is_born_later := stays.born_at > stays.admitted_at).any():
        evidence = f"born_at is after admitted_at in {is_born_later.sum():,} stays ({locate(is_born_later)})"
        yield Violation("birth-years", evidence, "export the year of birth with four digits")
    # De-identified data gives a minority of old patients an age such as 300.
    is_too_old = stays.age > MAX_AGE_YEARS
    if is_too_old.sum() > stays.age.count() / 2:
        evidence = f"age is over {MAX_AGE_YEARS} in {is_too_old.sum():,} of {len(stays):,} stays ({locate(is_too_old)})"
        yield Violation("age-units", evidence, "convert ages in days or months to years")


def check_sexes(sex: pd.Series, locate: Locate) -> Iterator[Violation]:
    sex = sex.str.lower()
    # `validate_stays` raises a separate error for numeric codes.
    is_unrecognized = ~sex.isin(SEXES) & ~sex.str.fullmatch(rf"{UNKNOWN_SEX}|[\d.,]+")
    if is_unrecognized.mean() > MAX_UNRECOGNIZED_SEX_FRACTION:
        evidence = f"sex is not recognized in {is_unrecognized.sum():,} of {len(sex):,} stays"
        fix = "write F or M, or translate the column with `values` in a mapping"
        yield Violation("sex-values", f"{evidence} ({locate(is_unrecognized)})", fix)


def check_late_deaths(stays: pd.DataFrame, locate: Locate) -> Iterator[Violation]:
    """`died_at` must be empty for placeholders, and for deaths that are known to follow the hospital discharge."""
    is_unconfirmed = stays.died_at.notna() & stays.died_in_hospital.isna() & stays.hospital_discharged_at.isna()
    is_late = is_unconfirmed & (stays.died_at - stays.discharged_at > LATE_DEATH)
    if is_late.sum() > MAX_LATE_DEATH_FRACTION * is_unconfirmed.sum():
        evidence = (
            f"died_at is over {LATE_DEATH.days} days after discharge for {is_late.sum():,} of "
            f"{is_unconfirmed.sum():,} deaths ({locate(is_late)}), so it seems to include deaths outside the hospital"
        )
        yield Violation("late-deaths", evidence, "add the column died_in_hospital or hospital_discharged_at")


def find_overlapping_stays(stays: pd.DataFrame) -> pd.Series:
    """Return a mask of the stays that begin during an earlier stay of the patient, or with a longer one."""
    ordered = stays.sort_values(["admitted_at", "discharged_at", "stay_id"], ascending=[True, False, True])
    patient = ordered.patient_id
    previous_end = ordered.discharged_at.fillna(ordered.admitted_at).groupby(patient).cummax().groupby(patient).shift()
    is_duplicate = ordered.duplicated(["patient_id", "admitted_at"]) & ordered.discharged_at.isna()
    return ((previous_end - ordered.admitted_at > OVERLAP_TOLERANCE) | is_duplicate).reindex(stays.index)


def count_clock_hours(microseconds: np.ndarray, timezone: str | None) -> np.ndarray:
    """Return the number of times in each of the 24 hours of the local clock."""
    local = utc_to_local(pa.array(microseconds, TIME), timezone).cast(pa.int64()).to_numpy()
    return np.bincount(local // HOUR_MICROSECONDS % 24, minlength=24)


def check_clock(column: str, hour_counts: np.ndarray) -> Iterator[Violation]:
    """Twelve-hour formats write the hours 1 to 12, or 0 to 11."""
    (hours,) = np.nonzero(hour_counts)
    if len(hours) >= MIN_TWELVE_HOUR_COVERAGE and hours.max() <= (12 if hours.min() else 11):
        evidence = f"all {hour_counts.sum():,} values of {column} precede 13:00, as on a 12-hour clock without AM or PM"
        yield Violation("twelve-hour-clock", evidence, "export times on the 24-hour clock")


def check_row_counts(table_name: str, row_counts: RowCounts) -> Iterator[Violation]:
    """Check the reasons for which the rows of one table of events were dropped."""
    dropped = row_counts.dropped
    if row_count := dropped.get("id_in_another_format"):
        yield build_id_violation(f"the ids in {row_count:,} rows of {table_name}")
    selected_count = row_counts.rows - dropped.get("left_out_by_a_filter", 0)
    for reason, column in {"no_id": "stay_id or other id", "no_time": "time", "no_name": "item name"}.items():
        if dropped.get(reason, 0) > MAX_EMPTY_FRACTION * selected_count:
            evidence = f"the {column} is empty in {dropped[reason]:,} of {selected_count:,} rows of {table_name}"
            yield Violation("empty-cells", evidence, "fill in merged cells, or filter those rows out")
    if row_counts.rows and not selected_count:
        evidence = f"no row of {table_name} passes `where` and `unless`"
        yield Violation("unmatched-rules", evidence, "correct the values in the mapping")


def check_item_rules(rules: Iterable[str], matched_rules: Collection[str]) -> Iterator[Violation]:
    if unmatched := [rule for rule in dict.fromkeys(rules) if rule not in matched_rules]:
        evidence = f"{len(unmatched):,} item rules match no row ({'; '.join(unmatched[:MAX_NAMES_LISTED])})"
        yield Violation("unmatched-rules", evidence, "correct their names, from_unit and from_source, or remove them")


def check_scales(item_counts: pa.Table, items: pa.Table) -> Iterator[Violation]:
    """Check for items with values on two scales. `item_counts` is from `quality_checks.sum_item_counts`."""
    rows = items.to_pandas().assign(pair=quality_checks.find_scale_pairs(items)).merge(item_counts.to_pandas())
    counts = rows[quality_checks.SCALE_COLUMNS]
    minority = counts.min(axis=1)
    is_mixed = (minority >= MIN_MINORITY_SCALE_ROWS) & (minority > MAX_MINORITY_SCALE_FRACTION * counts.sum(axis=1))
    if descriptions := [
        f"{name} has {low:,} and {high:,} values on the {quality_checks.SCALE_PAIRS[pair].description} scales"
        for name, pair, low, high in rows[is_mixed & (rows.pair >= 0)][["name", "pair", *counts]].to_numpy()
    ]:
        evidence = " and ".join(descriptions[:MAX_NAMES_LISTED])
        yield Violation("mixed-scales", evidence, "convert the values to one scale, or give each scale its unit")


def check_unread_codes(unread_counts: pd.Series, row_count: int, fix: str) -> Iterator[Violation]:
    """`unread_counts` has the number of rows that are not read, by code prefix, of `row_count` rows in all."""
    if row_count - unread_counts.sum() < MIN_READ_FRACTION * row_count:
        # A rare prefix may be one patient's free text.
        frequent = unread_counts[unread_counts >= row_count / 100].nlargest(MAX_NAMES_LISTED)
        codes = ", ".join(f"{prefix} ({count:,})" for prefix, count in frequent.items()) or "many rare ones"
        evidence = f"only {row_count - unread_counts.sum():,} of {row_count:,} rows are read, and these codes are not"
        yield Violation("unread-rows", f"{evidence}: {codes}", fix)

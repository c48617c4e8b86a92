"""Conversion of a hospital's stay and diagnosis rows to canonical stays, with outcome and phenotype labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from scipy.special import bdtrc

from efficare.adapters.base import compute_hours_between
from efficare.adapters.config import BuildConfig
from efficare.data import validation
from efficare.data.benchmark import get_phenotypes_by_code
from efficare.data.generic_schema import INTEGER_ID, MAX_STAY_DURATION, is_placeholder, validate_stays
from efficare.io.table import Table
from efficare.io.timestamps import TIME, compute_day_ends

DAY = pd.Timedelta(days=1)
HALF_HOURS_PER_DAY = 48
FALSE_POSITIVE_RATE = 0.01
# Discharge rarely follows death by more than this, so an earlier time of death contradicts the discharge time.
MAX_TIME_TO_DISCHARGE = pd.Timedelta(hours=6)

Notes = dict[str, int]


def build_canonical_stays(
    rows: pd.DataFrame, table: Table, config: BuildConfig, has_dates: bool = True, is_published: bool = False
) -> tuple[pd.DataFrame, Notes, dict[str, str]]:
    """Return the canonical stays, counts for the manifest, and the accepted checks.

    `rows` is read from `table`, and has the columns of the generic `stays` table and `death_day_end`.
    """
    dialect = config.dialect
    has_placeholder_death = (rows.died_at - rows.admitted_at).abs() > MAX_STAY_DURATION
    has_placeholder_discharge = is_placeholder(rows.hospital_discharged_at, rows.admitted_at)
    hospital_discharged_at = rows.hospital_discharged_at.mask(has_placeholder_discharge)
    rows = rows.assign(died_at=rows.died_at.mask(has_placeholder_death), hospital_discharged_at=hospital_discharged_at)
    accepted_checks = {}
    if not is_published:
        discharged_at = rows.discharged_at.mask(is_placeholder(rows.discharged_at, rows.admitted_at))
        age = rows.age.mask(rows.age.isin(dialect.missing_codes))
        rows_to_check = rows.assign(discharged_at=discharged_at, age=age)
        violations = validation.check_stays(rows_to_check, table.locate_first_row, dialect.timezone, has_dates)
        accepted_checks = validation.enforce_checks(violations, config.accept)
    if "born_at" in rows:
        rows = rows.assign(age=rows.age.mask((rows.born_at > rows.admitted_at) & (rows.age < 0)))
    stays = validate_stays(rows, dialect, table.raise_for_invalid_rows, check_lengths=not is_published)

    died_at = stays.died_at
    day_end = pd.Series(pd.NaT, stays.index, died_at.dtype)
    if has_dates:
        day_end = find_death_day_ends(died_at, stays.discharged_at, dialect.timezone, table.has_utc_offsets())
        # The midnights that the file's UTC offsets identify take precedence.
        day_end = stays.death_day_end.mask(died_at.isna()).fillna(day_end)
    table.raise_for_invalid_rows(
        stays.died_in_hospital.eq(False) & day_end.isna() & (died_at <= stays.discharged_at),
        "died_at is within the stay, but died_in_hospital is false; correct one of them",
    )
    # The hospital discharge may itself have only a date, hence the margin of a day.
    is_after_hospital = died_at - hospital_discharged_at > DAY
    died_at = estimate_death_times(died_at, day_end, stays.discharged_at, hospital_discharged_at)
    is_confirmed = stays.died_in_hospital.fillna(False).astype(bool)
    last_discharge = pd.concat([stays.discharged_at, hospital_discharged_at], axis=1).max(axis=1)
    died_at = died_at.mask(is_after_hospital, last_discharge.where(is_confirmed))
    stays = add_mortality_labels(stays, died_at, has_placeholder_death | is_after_hospital)

    stays["excluded"] = False
    if has_dates and not is_published and "overlapping-stays" not in config.accept:
        stays["excluded"] = validation.find_overlapping_stays(stays)
    notes = {
        "death_dates_that_no_stay_can_have": int(has_placeholder_death.sum()),
        "discharge_dates_that_no_stay_can_have": int(stays.placeholder_discharge.sum()),
        "deaths_with_only_a_date": int((day_end.notna() & np.isfinite(stays.death_hour)).sum()),
        "stays_dropped_for_overlapping_another_of_their_patient": int(stays.excluded.sum()),
    }
    group_columns = {name: stays[name].where(stays[name] != "") for name in ("ethnicity", "site")}
    return stays.assign(**group_columns).reset_index(drop=True), notes, accepted_checks


def find_death_day_ends(died: pd.Series, discharged: pd.Series, timezone: str | None, has_offsets: bool) -> pd.Series:
    """Return the end of the day for each death that has only a date, and NaT for the others.

    Exports write a date as midnight in some time zone. One in UTC omits the hospital's time zone, so local midnight is
    inferred from the distribution of the times.
    """
    times = pa.array(died, TIME)
    day_end = compute_day_ends(times, times, timezone).to_pandas().set_axis(died.index)
    half_hour = (died - died.dt.floor("D")) / pd.Timedelta(minutes=30)
    is_candidate = (half_hour % 1 == 0) & (died != discharged)
    counts = np.bincount(half_hour[is_candidate].astype(int), minlength=HALF_HOURS_PER_DAY)
    is_midnight = pd.Series(False, died.index)
    if counts.any():
        # Daylight saving time splits a zone's midnights between two times, an hour apart.
        pair_counts = counts + np.roll(counts, -2)
        peak_index = int(pair_counts.argmax())
        p_value = 24 * bdtrc(pair_counts[peak_index] - 1, counts.sum(), 2 / 24)
        if p_value < FALSE_POSITIVE_RATE or (has_offsets and pair_counts[peak_index] > died.count() / 2):
            is_midnight = is_candidate & half_hour.isin([peak_index, (peak_index + 2) % HALF_HOURS_PER_DAY])
    if has_offsets and timezone is None:
        is_midnight |= (half_hour % 2 == 0) & (discharged - died).between(MAX_TIME_TO_DISCHARGE, DAY)
    return day_end.fillna((died + DAY).where(is_midnight))


def estimate_death_times(
    died: pd.Series, day_end: pd.Series, unit_discharge: pd.Series, hospital_discharge: pd.Series
) -> pd.Series:
    """Move a death that has only a date to the later discharge on that day, and at most to the end of the day.

    A hospital discharge at the same midnight has only a date too, and so is ignored.
    """
    discharges = [unit_discharge.where(unit_discharge >= died), hospital_discharge.where(hospital_discharge > died)]
    last_discharge = pd.concat(discharges, axis=1).max(axis=1)
    return last_discharge.where(last_discharge < day_end, day_end).fillna(died)


def add_mortality_labels(stays: pd.DataFrame, died_at: pd.Series, has_other_death_date: pd.Series) -> pd.DataFrame:
    """Add mortality labels. Without death flags, an empty `died_at` means survival, unless the column is all empty."""
    death_flag = stays.died_in_hospital
    survived = death_flag.eq(False).fillna(False).astype(bool)
    died_at = died_at.mask(survived)
    died = death_flag.fillna(False).astype(bool) | died_at.notna()
    if death_flag.isna().all() and (died | has_other_death_date).any():
        survived = ~died
    has_discharges = bool(stays.hours.notna().any())
    is_in_icu = stays.hours.isna() & ~died & has_discharges
    survived &= ~is_in_icu
    death_hour = compute_hours_between(stays.admitted_at, died_at)
    return stays.assign(
        in_the_unit=is_in_icu,
        hours=stays.hours.fillna(death_hour.clip(lower=0)) if has_discharges else stays.hours,
        mortality=np.select([died, survived], [1, 0], np.nan),
        death_hour=death_hour.mask(survived, np.inf) if death_hour.notna().any() else np.nan,
    )


def add_phenotype_labels(stays: pd.DataFrame, rows: pd.DataFrame, key: str, table: Table) -> tuple[pd.DataFrame, Notes]:
    """Add phenotype labels from `rows`, which has `code`, `icd_version` and the column `key` to join stays on."""
    version = rows.icd_version.str.extract(r"(?i)^(?:icd[- ]?)?(9|10)(?:[.,]0|[- ]?[a-z]{2})?$")[0]
    table.raise_for_invalid_rows(version.isna() & (rows.code != ""), "icd_version is neither 9 nor 10; correct it")
    rows = split_code_lists(rows.assign(icd_version=version)[rows.code != ""].astype({"icd_version": int}))
    rows = rows.assign(code=normalize_icd_codes(rows.code))
    is_known_stay = rows[key].isin(stays[key])
    phenotypes, notes = group_phenotypes_by(key, rows[is_known_stay])
    stays = stays.assign(phenotypes=phenotypes.reindex(stays[key].mask(stays.in_the_unit)).to_numpy())
    return stays, notes | {"diagnoses_of_unknown_stays": int((~is_known_stay).sum())}


def cast_integer_ids(stays: pd.DataFrame) -> pd.DataFrame:
    """Cast id columns that hold only integers to int64, so that outputs join with the input. 007 stays a string."""
    integer_columns = [name for name in ("stay_id", "patient_id") if stays[name].str.fullmatch(INTEGER_ID).all()]
    return stays.astype(dict.fromkeys(integer_columns, np.int64))


MIN_ICD10_CODE_LENGTH = 3


def find_listed_code(code: str, icd_version: int) -> str | None:
    """Return the code in the phenotype table, or None. Newer ICD-10 codes match their longest listed prefix."""
    min_length = MIN_ICD10_CODE_LENGTH if icd_version == 10 else len(code)
    prefixes = (code[:length] for length in range(len(code), min_length - 1, -1))
    return next((prefix for prefix in prefixes if prefix in get_phenotypes_by_code(icd_version)), None)


def group_phenotypes_by(key: str, diagnoses: pd.DataFrame) -> tuple[pd.Series, dict[str, int]]:
    """Return the phenotypes per value of column `key`, from `code` and `icd_version`, and code match counts."""
    codes = diagnoses[["code", "icd_version"]].drop_duplicates()
    listed_codes = [find_listed_code(code, version) for code, version in codes.itertuples(index=False)]
    codes["phenotype"] = [
        get_phenotypes_by_code(version).get(code or "", -1)
        for code, version in zip(listed_codes, codes.icd_version, strict=True)
    ]
    codes["by_prefix"] = [match not in (None, code) for match, code in zip(listed_codes, codes.code, strict=True)]
    matched = diagnoses.merge(codes, on=["code", "icd_version"])
    phenotype_lists: dict[object, list[int]] = {key_value: [] for key_value in matched[key].unique().tolist()}
    unique_pairs = matched.loc[matched.phenotype >= 0, [key, "phenotype"]].drop_duplicates().sort_values("phenotype")
    for key_value, phenotype in zip(unique_pairs[key].tolist(), unique_pairs.phenotype.tolist(), strict=True):
        phenotype_lists[key_value].append(phenotype)
    return pd.Series(phenotype_lists, dtype=object), {
        "diagnoses_outside_the_25_phenotypes": int((matched.phenotype < 0).sum()),
        "diagnoses_matched_by_prefix": int(matched.by_prefix.sum()),
    }


def normalize_icd_codes(codes: pd.Series) -> pd.Series:
    """Convert I50.9 to I509, first restoring leading zeros that a spreadsheet dropped (38.9 becomes 0389)."""
    codes = codes.str.upper().str.replace(r"^(\d)(?=[.,])", r"00\1", regex=True)
    return codes.str.replace(r"^(\d\d)(?=[.,])", r"0\1", regex=True).str.replace(r"[^A-Z0-9]", "", regex=True)


def split_code_lists(diagnoses: pd.DataFrame) -> pd.DataFrame:
    """Return one row per code for cells such as `I50.9; N17.9`, ignoring words between the codes.

    No code is shorter than three characters, so `428,0` and `I50 9` are one code each.
    """
    cells = diagnoses.code.drop_duplicates()
    words = cells.str.replace(r"(?<=\d)[, ](?=\d\d?(?![\w.]))", ".", regex=True).str.findall(r"[\w.]+")
    codes = [
        [word for word in cell_words if any(map(str.isdigit, word))] or [cell]
        for cell, cell_words in zip(cells, words, strict=True)
    ]
    code_lists = diagnoses.code.map(dict(zip(cells, codes, strict=True)))
    return diagnoses.assign(code=code_lists).explode("code").astype({"code": str})

"""The schema and parsing of the generic `stays` and `events` tables, used by the build and the online scorer."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data import events
from efficare.data.alignment import RawEvents, get_row_stay_pairs
from efficare.data.events import AGE_CAP_YEARS, HOUR_MICROSECONDS, ITEM_SCHEMA, MAX_STAY_HOURS
from efficare.data.ids import IdIndex
from efficare.data.quality_checks import COMMON_SENTINELS
from efficare.data.row_status import RowStatus
from efficare.data.vocabulary import BODY_MEASURES
from efficare.io import columns
from efficare.io.arrays import MISSING_TIME, factorize_rows, to_microseconds
from efficare.io.dialect import Dialect
from efficare.io.numbers import NumberFormat
from efficare.io.text import NA_KEY, normalize_text, normalize_units, replace_null_markers
from efficare.io.timestamps import MAX_VALID_TIME, MIN_VALID_TIME

STAY_COLUMNS = {
    "stay_id": columns.NON_NULL_ID,
    "admitted_at": columns.NON_NULL_TIME_OF_DAY,
    "discharged_at": columns.TIME_OF_DAY.as_optional(),
    "age": columns.AGE.as_optional(),
    "sex": columns.TEXT.as_optional(),
}
EVENT_COLUMNS = {
    "stay_id": columns.ID,
    "time": columns.TIME_OF_DAY,
    "name": columns.NAME.as_optional(),
    "value": columns.VALUE,
    "available_at": columns.TIME_OF_DAY.as_optional(),
    **dict.fromkeys(("source", "unit", "role"), columns.TEXT.as_optional()),
    "item": columns.KEY.as_optional(),
    "event_id": columns.ID.as_optional(),
    "retracted": columns.FLAG.as_optional(),
    "day_end": columns.DAY_END,
}
ITEM_COLUMNS = ["source", "item", "name", "unit", "role"]
MAX_STAY_DURATION = pd.Timedelta(hours=MAX_STAY_HOURS)
INTEGER_ID = r"0|[1-9][0-9]{0,17}"
DEFAULT_SOURCE = "chart"
POUND = 0.45359237
OUNCE = POUND / 16
INCH = 2.54
# Conversion factors to kilograms or centimetres.
UNIT_FACTORS = {
    "weight": {
        **dict.fromkeys(("", "kg", "kgs", "kilogram", "kilograms"), 1.0),
        **dict.fromkeys(("g", "gm", "gram", "grams"), 0.001),
        **dict.fromkeys(("lb", "lbs", "pound", "pounds", "[lb_av]"), POUND),
        **dict.fromkeys(("oz", "ounce", "ounces", "[oz_av]"), OUNCE),
    },
    "height": {"": 1.0, "cm": 1.0, "m": 100.0, **dict.fromkeys(("in", "inch", "inches", "[in_i]"), INCH)},
}
FACTOR_BY_ROLE_AND_UNIT = {
    f"{role} {unit}": factor for role in BODY_MEASURES for unit, factor in UNIT_FACTORS[role].items()
}
SEXES = {
    **dict.fromkeys(("f", "female", "woman", "w", "weiblich"), "F"),
    **dict.fromkeys(("m", "male", "man", "männlich"), "M"),
}

RaiseForInvalidRows = Callable[[pd.Series, str], None]


def is_placeholder(time: pd.Series, admitted: pd.Series) -> pd.Series:
    """Return a mask of placeholder dates such as 9999-12-31 or 1970-01-01. Other dates as distant are data errors."""
    is_near_new_year = (time + pd.Timedelta(days=2)).dt.day_of_year <= 3
    is_distant = (time - admitted).abs() > MAX_STAY_DURATION
    return is_distant & (is_near_new_year | ~time.between(MIN_VALID_TIME, MAX_VALID_TIME))


def validate_stays(
    stays: pd.DataFrame, dialect: Dialect, raise_for_invalid_rows: RaiseForInvalidRows, check_lengths: bool = True
) -> pd.DataFrame:
    """Validate `stays`, add `hours` and `placeholder_discharge`, and normalize `age` and `sex`."""
    is_out_of_range = ~stays.admitted_at.between(MIN_VALID_TIME, MAX_VALID_TIME)
    raise_for_invalid_rows(is_out_of_range, "admitted_at is outside the supported date range; correct it")
    placeholder = is_placeholder(stays.discharged_at, stays.admitted_at)
    stays = stays.assign(
        placeholder_discharge=placeholder,
        discharged_at=stays.discharged_at.mask(placeholder),
        age=stays.age.mask(stays.age.isin(dialect.missing_codes)),
    )
    hours = (stays.discharged_at - stays.admitted_at) / pd.Timedelta(hours=1)
    raise_for_invalid_rows(stays.stay_id.duplicated(), "duplicate stay_id; keep one row for each stay")
    if check_lengths:
        raise_for_invalid_rows(hours < 0, "discharged_at is before admitted_at; correct one of them")
        message = f"the stay is longer than the limit of {MAX_STAY_HOURS:,} hours; check its dates"
        raise_for_invalid_rows(hours > MAX_STAY_HOURS, message)
    is_sentinel = stays.age.isin(COMMON_SENTINELS)
    raise_for_invalid_rows(is_sentinel, "age is a missing-value code; leave it empty, or pass --missing-codes")
    raise_for_invalid_rows(stays.age < 0, "age is negative; leave it empty if it is unknown")
    raise_for_invalid_rows(stays.sex.str.fullmatch(r"[\d.,]+"), "sex is a number, which is ambiguous; write F or M")
    return stays.assign(hours=hours, age=stays.age.clip(upper=AGE_CAP_YEARS), sex=stays.sex.str.lower().map(SEXES))


def clean_names(names: pa.Array) -> pa.Array:
    """Normalize no-break spaces, NUL padding and decomposed accents (macOS), so that they do not create new items."""
    composed = pc.utf8_normalize(names, "NFC")
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(composed, r"[\x{0}\x{a0}\x{202f}]", " "))


def build_item_table(source: pa.Array, key: pa.Array, name: pa.Array, unit: pa.Array, role: pa.Array) -> pa.Table:
    """Build the item table from the ITEM_COLUMNS. An item without a key is identified by its name and unit."""
    name = clean_names(name)
    unit = replace_null_markers(clean_names(unit)).fill_null("")
    source = pc.utf8_rtrim(normalize_text(replace_null_markers(source)), ".")
    # R writes NA for a missing key. It is read as the key of sodium only if the row has no name.
    key = pc.if_else(pc.and_(pc.equal(key, NA_KEY), pc.equal(name, "")), key, replace_null_markers(key))
    key = pc.coalesce(key, events.build_name_key(name, unit))
    role = normalize_text(pc.coalesce(replace_null_markers(role), name))
    role_and_unit = pc.binary_join_element_wise(role, normalize_units(unit), " ")
    factor_index = pc.index_in(role_and_unit, pa.array(list(FACTOR_BY_ROLE_AND_UNIT)))
    factor = pa.array(list(FACTOR_BY_ROLE_AND_UNIT.values()), pa.float64()).take(factor_index)
    role = pc.if_else(factor.is_valid(), role, None)
    items = pa.table([source.fill_null(DEFAULT_SOURCE), key, name, unit, role, factor], ITEM_SCHEMA)
    return items.append_column("has_source", source.is_valid())


def is_unidentified(items: pa.Table) -> np.ndarray:
    """Return whether each item from `build_item_table` has neither a key nor a name."""
    return pc.starts_with(items["key"], "\x1f").to_numpy()


def hash_event_ids(ids: pa.DictionaryArray) -> np.ndarray:
    """Return the hash of each row's event id, or 0 if it has none."""
    has_id = np.asarray(pc.not_equal(ids.dictionary, ""))
    return (events.hash_strings(ids.dictionary) * has_id)[ids.indices.to_numpy()]


def resolve_event_times(
    charted: np.ndarray, stored: np.ndarray, retracts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return chart times, store times and the count of placeholder store times. A retraction needs only one time."""
    charted = np.where(retracts & (charted == MISSING_TIME), stored, charted)
    placeholder = (stored != MISSING_TIME) & (np.abs(stored - charted) > MAX_STAY_HOURS * HOUR_MICROSECONDS)
    placeholder &= charted != MISSING_TIME
    return charted, np.where(placeholder, MISSING_TIME, stored), int(placeholder.sum())


def parse_event_block(stay_ids: IdIndex, has_event_ids: bool, block: pa.RecordBatch) -> RawEvents:
    stay = stay_ids.find(block["stay_id"])
    item, cells = factorize_rows(*block.select(ITEM_COLUMNS))
    items = build_item_table(*cells)
    retracts = np.asarray(block["retracted"].fill_null(False))
    charted, stored = to_microseconds(block["time"]), to_microseconds(block["available_at"])
    charted, stored, placeholder_count = resolve_event_times(charted, stored, retracts)
    has_no_name = is_unidentified(items)[item] & ~retracts
    status = np.select([charted == MISSING_TIME, has_no_name], [RowStatus.NO_TIME, RowStatus.NO_NAME]).astype(np.int8)
    stay_ids.set_unknown_status(status, block["stay_id"], stay, RowStatus.NAMES_AN_UNKNOWN_STAY)
    return RawEvents(
        status=status,
        pairs=get_row_stay_pairs(status, stay),
        charted=charted,
        stored=stored,
        day_end=to_microseconds(block["day_end"]),
        item=item,
        items=items,
        value=block["value"],
        event_id=hash_event_ids(block["event_id"]) if has_event_ids else None,
        retracts=retracts,
        unit_in_item_id=True,
        placeholder_store_time_count=placeholder_count,
        number_format=NumberFormat.from_block(block),
    )

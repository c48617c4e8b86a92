"""Item-level data quality checks: date-only timestamps, mixed scales and missing-value sentinels such as -999.

Each block is counted independently, and the counts are summed.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.alignment import IS_INPUT, IS_TEXT, AlignedEvents

# Common missing-value sentinels. -1 and 99 are excluded, since they are valid on many scales.
COMMON_SENTINELS = np.array(
    [-99, -99.9, *(sign * nines for nines in (999, 999.9, 9999, 99999, 999999) for sign in (-1, 1))]
)
SENTINEL_COLUMNS = [f"{prefix} {code:g}" for prefix in ("at", "near") for code in COMMON_SENTINELS]
SCALE_COLUMNS = ["on the low scale", "on the high scale"]
COLUMNS = ["at midnight", "timed", "delayed", *SCALE_COLUMNS, *SENTINEL_COLUMNS]
SCHEMA = pa.schema(dict.fromkeys(["item", *COLUMNS], pa.int64()))
# With hourly charting, 1 in 24 rows is expected at midnight.
MIN_DATE_ONLY_ROWS = 5
MIN_DATE_ONLY_FRACTION = 0.9


class ScalePair(NamedTuple):
    """Two scales of one measurement, with the disjoint ranges of their plausible values."""

    pattern: str
    """Matches the item's name followed by its unit."""
    low_range: tuple[float, float]
    high_range: tuple[float, float]
    description: str


SCALE_PAIRS = (
    ScalePair(r"temp|° ?[cf]\b|℃|℉|\bdeg ?[cf]\b|\bcel\b", (30, 45), (86, 113), "Celsius and Fahrenheit"),
    ScalePair(
        r"fi ?o[2₂]|s[pa]o[2₂]|saturation|o2.?sat|ha?ematocrit|\bhct\b", (0.15, 1), (15, 100), "fraction and percent"
    ),
)


def find_scale_pairs(items: pa.Table) -> np.ndarray:
    """Return each item's index in SCALE_PAIRS, or -1."""
    label = pc.binary_join_element_wise(items["name"], items["unit"].fill_null(""), " ")
    masks = [pc.match_substring_regex(label, pair.pattern, ignore_case=True).to_numpy() for pair in SCALE_PAIRS]
    return np.select(masks, range(len(masks)), -1)


def count_scales(aligned: AlignedEvents) -> np.ndarray:
    """Return items × SCALE_COLUMNS, from the numbers after a mapping's unit conversion."""
    counts = np.zeros((len(aligned.items), len(SCALE_COLUMNS)), np.int64)
    pair_index = find_scale_pairs(aligned.items)
    if (pair_index >= 0).any():
        (rows,) = np.nonzero((pair_index >= 0)[aligned.item] & (aligned.flags & (IS_INPUT | IS_TEXT) == IS_INPUT))
        subset = aligned._replace(item=aligned.item[rows], value=aligned.value[rows], flags=aligned.flags[rows])
        number = subset.get_content().view(np.float64)
        ranges = np.array([(pair.low_range, pair.high_range) for pair in SCALE_PAIRS])[pair_index[subset.item]]
        for scale in range(len(SCALE_COLUMNS)):
            is_in_range = (ranges[:, scale, 0] <= number) & (number <= ranges[:, scale, 1])
            counts[:, scale] = np.bincount(subset.item[is_in_range], minlength=len(counts))
    return counts


def count_sentinels(aligned: AlignedEvents) -> np.ndarray:
    """Return items × SENTINEL_COLUMNS. A value is near a sentinel if it is at least half as large."""
    # Categories are the ranges between the halved sentinels, followed by the sentinels themselves.
    edges = np.sort(COMMON_SENTINELS / 2)
    range_count = len(edges) + 1
    number = np.nan_to_num(aligned.values.number)
    category = np.searchsorted(edges, number)
    for index, sentinel in enumerate(COMMON_SENTINELS):
        category[number == sentinel] = range_count + index
    item_count, category_count = len(aligned.item_ids), range_count + len(COMMON_SENTINELS)
    is_input = aligned.flags & IS_INPUT != 0
    cells = aligned.item[is_input].astype(np.int64) * category_count + category[aligned.value[is_input]]
    counts = np.bincount(cells, minlength=item_count * category_count).reshape(item_count, category_count)
    is_above = np.arange(range_count)[:, None] > np.searchsorted(edges, COMMON_SENTINELS / 2)
    is_near = np.where(COMMON_SENTINELS > 0, is_above, ~is_above)  # ranges × sentinels
    return np.hstack([counts[:, range_count:], counts[:, :range_count] @ is_near])


def count_rows(aligned: AlignedEvents, with_values: bool = True) -> pa.Table:
    """Return a row for each item. `with_values` also counts its numbers by scale and by missing-value code."""
    if aligned.at_midnight is None and aligned.delayed is None and not with_values:
        return SCHEMA.empty_table()
    counts = np.zeros((len(aligned.item_ids), len(COLUMNS)), np.int64)
    if aligned.at_midnight is not None:
        counts[:, :2] = aligned.at_midnight
    if aligned.delayed is not None:
        counts[:, 2] = aligned.delayed
    if with_values:
        counts[:, 3:] = np.hstack([count_scales(aligned), count_sentinels(aligned)])
    return pa.table([aligned.item_ids, *counts.T], SCHEMA)


def sum_item_counts(counts: pa.Table) -> pa.Table:
    sums = counts.group_by("item", use_threads=False).aggregate([(name, "sum") for name in COLUMNS])
    return sums.rename_columns({f"{name}_sum": name for name in COLUMNS}).select(SCHEMA.names)


def find_date_only_items(counts: pa.Table, item_ids: np.ndarray, sources: pa.Array) -> tuple[int, ...]:
    """Return the items charted almost only at midnight. A rare item is pooled with the other items of its source."""
    if counts["at midnight"].to_numpy().sum() < MIN_DATE_ONLY_ROWS:
        return ()
    item_counts = counts.select(["item", "at midnight", "timed"]).to_pandas().groupby("item").sum()
    source = pd.Series(sources.to_pylist(), item_ids).groupby(level=0).first().reindex(item_counts.index).fillna("")

    def is_mostly_midnight(frame: pd.DataFrame) -> pd.Series:
        return frame["at midnight"] >= MIN_DATE_ONLY_FRACTION * frame.timed.clip(lower=1)

    source_counts = item_counts.groupby(source).transform("sum")
    midnight_counts = item_counts["at midnight"].mask(is_mostly_midnight(source_counts), source_counts["at midnight"])
    return tuple(item_counts.index[is_mostly_midnight(item_counts) & (midnight_counts >= MIN_DATE_ONLY_ROWS)].tolist())


def find_sentinel_value(
    counts: pa.Table, true_values: Collection[float], is_in_range: Callable[[int, float], bool] = lambda *_: False
) -> tuple[int, float] | None:
    """Return an item and a suspected sentinel: one more frequent than all its other values at least half as large."""
    for sentinel in COMMON_SENTINELS[~np.isin(COMMON_SENTINELS, list(true_values))].tolist():
        exact_counts, near_counts = (counts[f"{prefix} {sentinel:g}"].to_numpy() for prefix in ("at", "near"))
        # A single 999 may be a typo, which does not affect the bins, so a positive sentinel must occur twice.
        is_suspect = (exact_counts > near_counts) & (exact_counts >= (1 if sentinel < 0 else 2))
        for item in sorted(counts["item"].to_numpy()[is_suspect].tolist()):
            if not is_in_range(item, sentinel):
                return item, sentinel
    return None


def describe_sentinel(item_name: str, sentinel: float) -> str:
    return f"{sentinel:g} is far from the other values of {item_name}, and may be a missing-value code"

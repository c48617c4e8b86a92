"""Fitting of each item's bin edges and quantiles to its training values, without disclosing any patient's value.

They are distributed in model bundles. Each is therefore either a value that occurs in five patients, or an unobserved
round number, with values from five patients between it and the next such point, and beyond the outermost one.

Values are counted in cells of 0.006% relative width, which bounds the histogram size. Histograms of partitions can be
merged, since each cell stores its first five patients.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from efficare.data.bins import EDGE_COUNT, QUANTILE_LEVELS, ValueDistribution, as_float32
from efficare.data.events import NO_TEXT
from efficare.data.privacy import MIN_PATIENTS, NO_PATIENT, insert_patient, merge_patient_sets
from efficare.utils.jit import jit

HISTOGRAM_SCHEMA = pa.schema(
    {
        "item": pa.int64(),
        "lowest": pa.float32(),
        "highest": pa.float32(),
        "events": pa.int64(),
        "patients": pa.list_(pa.int32(), MIN_PATIENTS),
    }
)
CELL_BITS = 9  # the low bits of a float32's 23-bit mantissa that are ignored in a cell key


class HistogramCells(NamedTuple):
    lowest: np.ndarray
    highest: np.ndarray
    events: np.ndarray
    patients: np.ndarray
    """Shape: cells × MIN_PATIENTS, padded with NO_PATIENT."""


def compute_cell_keys(item: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return integer keys that sort by item, then by value."""
    bits = value.view(np.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((item.astype(np.int64) << 32) + (1 << 31) + ordered_bits) >> CELL_BITS


def build_histogram(item: np.ndarray, item_ids: np.ndarray, value: np.ndarray, patient: np.ndarray) -> pa.Table:
    """Return the histogram of numeric events. `item` holds indices into `item_ids`."""
    value = as_float32(value)
    cell = pa.array(compute_cell_keys(item, value)).dictionary_encode()
    events = HistogramCells(value, value, np.ones(len(value), np.int64), patient.astype(np.int32)[:, None])
    cells = _merge_cells(cell.indices.to_numpy(), len(cell.dictionary), *events)
    return as_table(item_ids[cell.dictionary.to_numpy() >> (32 - CELL_BITS)], HistogramCells(*cells))


def as_table(item: np.ndarray, cells: HistogramCells) -> pa.Table:
    patients = pa.FixedSizeListArray.from_arrays(cells.patients.ravel(), MIN_PATIENTS)
    return pa.table([item, cells.lowest, cells.highest, cells.events, patients], HISTOGRAM_SCHEMA)


def merge_histograms(histograms: pa.Table) -> tuple[np.ndarray, HistogramCells]:
    """Merge equal cells, and return each cell's item and the cells. An item's cells are contiguous and ascending."""
    item = histograms["item"].combine_chunks().dictionary_encode()
    lowest, highest, events = (histograms[name].to_numpy() for name in ("lowest", "highest", "events"))
    patients = histograms["patients"].combine_chunks().flatten().to_numpy().reshape(-1, MIN_PATIENTS)
    keys, cell = np.unique(compute_cell_keys(item.indices.to_numpy(), lowest), return_inverse=True)
    cells = _merge_cells(cell, len(keys), lowest, highest, events, patients)
    return item.dictionary.to_numpy()[keys >> (32 - CELL_BITS)], HistogramCells(*cells)


def fit_distributions(histograms: pa.Table) -> dict[int, ValueDistribution]:
    """Return the distribution of each item id. Items with values from too few patients are omitted."""
    item, cells = merge_histograms(histograms)
    starts = np.sort(np.unique(item, return_index=True)[1])
    distributions = {}
    for item_id, start, stop in zip(item[starts].tolist(), starts, [*starts[1:], len(item)], strict=False):
        points, below, up_to = _find_reportable_points(*(column[start:stop] for column in cells))
        if len(points):
            total = cells.events[start:stop].sum()
            distributions[item_id] = build_distribution(points, below / total, up_to / total)
    return distributions


def build_distribution_columns(distributions: Mapping[int, ValueDistribution], tokens: pa.Table) -> dict[str, pa.Array]:
    """Return the distribution columns of a vocabulary. They are null for tokens with a text value."""
    features = zip(tokens["item"].to_pylist(), tokens["text"].to_pylist(), strict=True)
    fitted = [distributions.get(item) if text == NO_TEXT else None for item, text in features]
    return {
        name: pa.array(
            [distribution and getattr(distribution, name) for distribution in fitted], pa.list_(pa.float32())
        )
        for name in ValueDistribution._fields
    }


def build_distribution(points: np.ndarray, fraction_below: np.ndarray, fraction_up_to: np.ndarray) -> ValueDistribution:
    """Build a distribution in which each quantile is the point whose rank is nearest to its level."""
    midpoints = (fraction_up_to[:-1] + fraction_below[1:]) / 2

    def find_nearest(levels: np.ndarray) -> np.ndarray:
        return np.searchsorted(midpoints, levels * (1 - 1e-12))

    quantile_edges = points[find_nearest(np.linspace(0.01, 0.99, EDGE_COUNT))]
    even_edges = np.linspace(float(quantile_edges[0]), float(quantile_edges[-1]), EDGE_COUNT)
    quantile_indices = find_nearest(QUANTILE_LEVELS)
    ranks = (fraction_below[quantile_indices] + fraction_up_to[quantile_indices]) / 2
    return ValueDistribution(*map(as_float32, (quantile_edges, even_edges, points[quantile_indices], ranks)))


@jit()
def _merge_cells(
    cell: np.ndarray, cell_count: int, lowest: np.ndarray, highest: np.ndarray, events: np.ndarray, patients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    low = np.full(cell_count, np.inf, np.float32)
    high = np.full(cell_count, -np.inf, np.float32)
    total = np.zeros(cell_count, np.int64)
    for row in range(len(cell)):
        cell_index = cell[row]
        low[cell_index] = min(low[cell_index], lowest[row])
        high[cell_index] = max(high[cell_index], highest[row])
        total[cell_index] += events[row]
    return low, high, total, merge_patient_sets(cell, cell_count, patients)


@jit()
def _find_reportable_points(
    lowest: np.ndarray, highest: np.ndarray, events: np.ndarray, patients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the reportable points of one item's sorted cells, and the event counts below and up to each point."""
    points = np.empty(len(events), np.float32)
    below = np.empty(len(events), np.int64)
    up_to = np.empty(len(events), np.int64)
    patient_set = np.full((1, MIN_PATIENTS), NO_PATIENT, np.int32)  # the patients since the last point
    point_count = cumulative_count = 0
    ends_in_gap = False
    for cell in range(len(events)):
        cumulative_count += events[cell]
        for slot in range(MIN_PATIENTS):
            insert_patient(patient_set, 0, patients[cell, slot])
        if patient_set[0, -1] == NO_PATIENT:
            continue
        ends_in_gap = False
        if patients[cell, -1] != NO_PATIENT and lowest[cell] == highest[cell]:
            points[point_count] = lowest[cell]
            below[point_count] = cumulative_count - events[cell]
        else:
            points[point_count] = (
                _find_round_number(highest[cell], lowest[cell + 1]) if cell + 1 < len(events) else np.nan
            )
            below[point_count] = cumulative_count
            if np.isnan(points[point_count]):
                continue
            ends_in_gap = True
        up_to[point_count] = cumulative_count
        point_count += 1
        patient_set[:] = NO_PATIENT
    # If the last point is in a gap between values, fewer than five patients are above it, so it is dropped.
    point_count -= ends_in_gap
    return points[:point_count], below[:point_count], up_to[:point_count]


@jit()
def _find_round_number(low: float, high: float) -> float:
    """Return the float32 with the fewest digits strictly between `low` and `high`, or NaN if there is none."""
    middle = (np.float64(low) + np.float64(high)) / 2
    max_exponent = np.floor(np.log10(np.float64(high) - np.float64(low))) + 1
    for digits in range(3):
        step = 10.0 ** (max_exponent - digits)
        number = np.float32(np.rint(middle / step) * step)
        if low < number < high:
            return float(number)
    return np.nan

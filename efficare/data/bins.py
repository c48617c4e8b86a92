"""Value bins: ten between an item's 1st and 99th training percentile, and one for each tail."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from efficare.utils.jit import jit

BIN_COUNT = 12
NO_BIN = BIN_COUNT
EDGE_COUNT = BIN_COUNT - 1
QUANTILE_COUNT = 33
QUANTILE_LEVELS = np.array([NormalDist().cdf(score) for score in np.linspace(-2.75, 2.75, QUANTILE_COUNT)])
FLOAT32_MAX = float(np.finfo(np.float32).max)


class ValueDistribution(NamedTuple):
    """The distribution of an item's numeric values in the training split."""

    quantile_edges: np.ndarray
    even_edges: np.ndarray
    knots: np.ndarray
    """The quantiles at QUANTILE_LEVELS."""
    knot_ranks: np.ndarray
    """The mid-ranks of those quantiles, which differ from the levels where values are tied."""


def as_float32(values: np.ndarray) -> np.ndarray:
    """Clip and cast to float32, the dtype in which values are always compared with bin edges."""
    return np.clip(values, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


@jit()
def compute_value_bins(values: np.ndarray, tokens: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the bin of each value. `edges` is tokens × EDGE_COUNT.

    Bins are left-closed, and the tenth is closed on both sides. A value that equals several edges gets the middle one
    of their bins, which separates it from both lower and higher values.
    """
    bins = np.empty(len(values), np.uint8)
    for event in range(len(values)):
        value = values[event]
        token = tokens[event]
        comparison_count = 0
        if token < 0:
            bins[event] = NO_BIN
            continue
        # The edges are counted without an `if`, since the CPU would mispredict such a branch half the time.
        for edge in range(1, EDGE_COUNT - 1):
            comparison_count += (edges[token, edge] < value) + (edges[token, edge] <= value)
        bin_index = (value >= edges[token, 0]) * (1 + (comparison_count + 1) // 2) + (
            value > edges[token, EDGE_COUNT - 1]
        )
        bins[event] = bin_index + NO_BIN * np.isnan(value - edges[token, 0])
    return bins

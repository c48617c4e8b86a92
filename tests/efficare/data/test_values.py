import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from efficare.data.bins import BIN_COUNT, NO_BIN, as_float32, compute_value_bins
from efficare.data.events import NO_TEXT, hash_strings, parse_values, to_hour_bucket
from efficare.data.generic_schema import build_item_table
from efficare.data.quantiles import build_histogram, fit_distributions


def compute_bins(values, edges):
    tokens = np.zeros(len(values), np.int32)
    return compute_value_bins(as_float32(np.asarray(values, float)), tokens, edges[None]).astype(int)


def fit_distribution(values, counts, patient=None):
    """Fit a value distribution. If `patient` is None, each value belongs to a different patient."""
    values = np.repeat(values, counts)
    patient = np.arange(len(values)) if patient is None else patient
    halves = (slice(0, None, 2), slice(1, None, 2))
    histograms = [
        build_histogram(np.zeros(len(values[half]), int), np.array([7]), values[half], patient[half]) for half in halves
    ]
    return fit_distributions(pa.concat_tables(histograms)).get(7)


@pytest.mark.parametrize(
    ("string", "number"),
    [("7.4", 7.4), (" 12 ", 12), ("-.5", -0.5), ("99.", 99), ("1e2", 100), (">90", 90), ("<= 0.3", 0.3), ("≥-2", -2)],
)
def test_numeric_strings_parse_as_numbers(string, number):
    values = parse_values(pa.array([string]))
    assert (values.number[0], values.text_id[0]) == (number, NO_TEXT)


@pytest.mark.parametrize(
    "string", [">high", "1.2.3", "120/80/60", "3/4 full", "1/", "<>5", "inf", "None", "0x10", "1_000", "١٢"]
)
def test_non_numeric_strings_parse_as_text(string):
    values = parse_values(pa.array([string]))
    assert np.isnan(values.number[0])
    assert values.text[0].as_py() == string


@given(st.lists(st.text() | st.from_regex(r"[-+ ]?[0-9.e]{0,9}", fullmatch=True)))
def test_no_value_is_both_number_and_text(strings):
    values = parse_values(pa.array(strings, pa.string()))
    for string, number, text in zip(strings, values.number, values.text_id, strict=True):
        assert np.isnan(number) or (number == float(string) and text == NO_TEXT)


def test_pair_parses_as_two_numbers_and_as_text_in_format_1():
    strings = pa.array(["120/80", "5 / 5", ">300/<20", ">90"])
    values = parse_values(strings)
    assert (values.number[:2].tolist(), values.second[:2].tolist()) == ([120, 5], [80, 5])
    assert parse_values(strings, limits_and_pairs=False).text == strings


def test_string_hashes_are_stable():
    assert hash_strings(pa.array(["chart\x1f211", "Asystole"])).tolist() == [-9188442046201730683, 3764174741084995751]


def test_event_on_hour_boundary_is_available_at_that_hour():
    assert to_hour_bucket(np.array([0, 1, 3600, 3601, 7200])).tolist() == [0, 0, 0, 1, 1]


def test_quantile_bins_have_equal_counts_and_even_bins_equal_widths():
    values = np.sort(np.random.default_rng(0).lognormal(size=10_000))
    distribution = fit_distribution(values, np.ones(len(values), int))
    # Edges are restricted to boundaries between groups of five patients.
    bin_counts = np.bincount(compute_bins(values, distribution.quantile_edges))
    np.testing.assert_allclose(bin_counts, [100, *[980] * 10, 100], atol=5)
    np.testing.assert_allclose(np.diff(distribution.even_edges), np.ptp(distribution.quantile_edges) / 10, rtol=1e-4)


def test_outlier_does_not_move_bin_edges():
    distribution = fit_distribution(np.array([12.0, 18, 24, 7_000_400]), np.array([300, 400, 300, 1]))
    assert distribution.even_edges[-1] == 24
    assert compute_bins([7_000_400, np.nan], distribution.even_edges).tolist() == [BIN_COUNT - 1, NO_BIN]


def test_constant_item_bins_separate_lower_and_higher_values():
    distribution = fit_distribution(np.array([5.0]), np.array([100]))
    assert compute_bins([4, 5, 6], distribution.quantile_edges).tolist() == [0, 6, 11]


@given(st.dictionaries(st.floats(-1e30, 1e30), st.integers(5, 1000), min_size=1), st.lists(st.floats(allow_nan=False)))
def test_bins_are_monotonic_in_value(counts, probes):
    values = np.array(sorted(counts))
    distribution = fit_distribution(values, np.array([counts[value] for value in values]))
    for edges in distribution[:2] if distribution else ():
        bins = compute_bins(sorted([*probes, *values]), edges)
        assert (np.diff(bins) >= 0).all()
        assert 0 <= bins[0] <= bins[-1] < BIN_COUNT


@given(st.integers(0, 1000), st.integers(1, 60), st.sampled_from([0, 1, 5]))
def test_edges_and_quantiles_do_not_identify_fewer_than_five_patients(seed, patient_count, decimals):
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patient_count), rng.integers(1, 30, patient_count))
    values = as_float32(np.round(rng.normal(80, 15, patient_count)[patient] + rng.normal(0, 1, len(patient)), decimals))
    distribution = fit_distribution(values, 1, patient)
    assert distribution is not None or patient_count < 12
    if distribution is None:
        return
    for point in {*distribution.quantile_edges, *distribution.knots, *distribution.even_edges[[0, -1]]}:
        assert not 0 < len(set(patient[values == point])) < 5
        assert min(len(set(patient[values <= point])), len(set(patient[values >= point]))) >= 5


def test_full_width_digits_are_numbers_and_superscripts_are_not():
    values = parse_values(pa.array(["\uff18\uff10\uff0e\uff15", "10³"]))
    np.testing.assert_array_equal(values.number, [80.5, np.nan])


def test_lab_source_name_is_normalized():
    sources = pa.array(["lab", " LAB ", "Lab.", "\uff4c\uff41\uff42"])
    blank = pa.repeat("", len(sources))
    assert set(build_item_table(sources, blank, blank, blank, blank)["source"].to_pylist()) == {"lab"}

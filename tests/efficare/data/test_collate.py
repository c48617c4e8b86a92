import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from efficare.data.collate import collate_stays
from efficare.data.store import InputDropout
from efficare.tasks.builtin import DECOMPENSATION, LENGTH_OF_STAY, MORTALITY
from tests.support.loaders import make_store
from tests.support.stays import make_tiny_stays, make_tiny_vocabulary

STAY_LENGTHS = st.lists(st.floats(0.1, 60), min_size=1, max_size=5)


def list_row_source_tokens(batch):
    segment = np.repeat(np.arange(len(batch.segment_offsets) - 1), batch.segment_offsets.diff())
    return sorted(zip(segment // 3, segment % 3, batch.tokens[batch.token].tolist(), strict=True))


@given(STAY_LENGTHS, st.integers(1, 70), st.integers(0, 1000))
def test_in_vocabulary_events_are_collated_once_by_hour_and_source(hours, max_hours, seed):
    vocabulary = make_tiny_vocabulary()
    stays, events = make_tiny_stays(hours, seed)
    batch = collate_stays(stays, events, vocabulary, np.minimum(stays.bucket_counts, max_hours))
    expected = [
        (first_row + hour, vocabulary.source[token], token)
        for first_row, stay in zip(batch.stay_offsets, events, strict=False)
        for hour, token in zip(stay.hour, stay.token, strict=True)
        if token >= 0 and hour < max_hours
    ]
    assert list_row_source_tokens(batch) == sorted(expected)


def test_dropout_has_configured_rate_and_is_independent_of_batch():
    vocabulary = make_tiny_vocabulary()
    store = make_store(*make_tiny_stays([720, 720, 720, 10]), vocabulary)
    dropout = InputDropout(0.15, 0.1, seed=1)
    no_dropout_batch = store.select_batch(np.arange(3))
    batch = store.select_batch(np.arange(3), dropout)
    larger_batch = store.select_batch(np.arange(4), dropout)
    assert abs(len(batch.token) / len(no_dropout_batch.token) - 0.85 * 0.9) < 0.03
    assert list_row_source_tokens(larger_batch)[: len(batch.token)] == list_row_source_tokens(batch)


@given(STAY_LENGTHS)
def test_labels_follow_benchmark_rules(hours):
    stays, _ = make_tiny_stays(hours)
    expected = [(stay, t) for stay, length in enumerate(hours) for t in range(5, 61) if t < length + 1e-6]
    for task in (DECOMPENSATION, LENGTH_OF_STAY):
        samples = task.get_samples(stays)
        assert list(zip(samples.stay_index, samples.hour, strict=True)) == expected
    dies_within_horizon = [stays.mortality[stay] and hours[stay] - t < 24 for stay, t in expected]
    assert DECOMPENSATION.get_samples(stays).label.tolist() == dies_within_horizon
    assert MORTALITY.get_samples(stays).stay_index.tolist() == [s for s, h in enumerate(hours) if h >= 48 - 1e-6]

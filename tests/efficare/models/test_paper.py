import numpy as np
import pytest
import torch

from efficare.data.collate import collate_stays
from tests.support.reference_paper import assert_same_outputs_and_gradients, compute_paper_reference
from tests.support.stays import OUTPUT_COUNT, make_tiny_network, make_tiny_stays, make_tiny_vocabulary


def test_parameter_count_matches_paper():
    assert sum(parameter.numel() for parameter in make_tiny_network("paper").parameters()) == 70_528


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_paper_model_matches_reference_implementation(backend):
    model = make_tiny_network("paper")
    vocabulary = make_tiny_vocabulary()
    stays, events = make_tiny_stays([9, 1, 14.5, 3])
    events[3] = events[3].take(slice(0))
    batch = collate_stays(stays, events, vocabulary, stays.bucket_counts)
    assert (batch.segment_offsets[::3].diff()[:9] == 0).any(), "the batch must contain an hour without events"
    assert (events[0].value[1:] == events[0].value[:-1]).any(), "the events must contain tied maxima"

    actual = model(batch, np.full(len(batch.hour), OUTPUT_COUNT), backend)
    stay_inputs = zip(events, stays.bucket_counts, stays.age, stays.female, strict=True)
    expected = torch.cat([compute_paper_reference(model, vocabulary, *inputs) for inputs in stay_inputs])
    assert_same_outputs_and_gradients(model, actual, expected)

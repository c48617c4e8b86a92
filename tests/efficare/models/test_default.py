import numpy as np
import pyarrow as pa
import pytest
import torch

from efficare.data.bins import QUANTILE_COUNT
from efficare.data.collate import collate_stays
from efficare.data.vocabulary import Vocabulary
from efficare.models.default import DefaultModelConfig
from efficare.models.feature_selection import MAX_SLOTS
from efficare.tasks.builtin import PHENOTYPING, TASKS
from tests.support.random_stays import make_full_size_vocabulary
from tests.support.reference_default import compute_default_reference
from tests.support.reference_paper import assert_same_outputs_and_gradients
from tests.support.stays import OUTPUT_COUNT, make_tiny_network, make_tiny_slots, make_tiny_stays, make_tiny_vocabulary


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_default_model_matches_reference_implementation(backend):
    model = make_tiny_network("default")
    vocabulary = make_tiny_vocabulary()
    stays, events = make_tiny_stays([9, 1, 14.5, 3])
    events[3] = events[3].take(slice(0))
    batch = collate_stays(stays, events, vocabulary, stays.bucket_counts)
    expected = [
        compute_default_reference(model, vocabulary, make_tiny_slots(), stay_events, t, age, female)
        for stay_events, hours, age, female in zip(events, stays.bucket_counts, stays.age, stays.female, strict=True)
        for t in range(hours)
    ]
    assert_same_outputs_and_gradients(
        model, model(batch, np.full(len(batch.hour), OUTPUT_COUNT), backend), torch.stack(expected)
    )


def test_output_is_mean_of_ensemble_members():
    model = make_tiny_network("default")
    stays, events = make_tiny_stays([9, 14])
    batch = collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts)
    output_counts = OUTPUT_COUNT * (np.arange(23) % 2)
    outputs, output_index = model.forward_ensemble(batch, output_counts)
    # A member has 16 units, which is too few for the 25 phenotypes, so only those outputs are fitted jointly.
    phenotype_columns = model.config.heads.get_columns(PHENOTYPING)
    for is_joint in outputs.std(dim=1) == 0:
        assert np.flatnonzero(is_joint).tolist() == list(range(phenotype_columns.start, phenotype_columns.stop))
    torch.testing.assert_close(
        outputs.mean(dim=1)[output_index[output_counts > 0], 12], model(batch, output_counts)[output_counts > 0, 12]
    )


def test_parameter_count_is_under_300_000_with_10_000_tokens():
    table = make_full_size_vocabulary().table
    column_values = {
        "knots": [list(range(QUANTILE_COUNT))],
        "knot_ranks": [[0.5] * QUANTILE_COUNT],
        "events": [100],
        "patients": [50],
    }
    for name, value in column_values.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(value * len(table), table[name].type))
    vocabulary = Vocabulary(table, ["chart", "lab", "output"])
    config = DefaultModelConfig(heads=DefaultModelConfig.build_heads(TASKS), slot_tokens=tuple(range(MAX_SLOTS)))
    model = config.build_model(torch.zeros(len(vocabulary), 100), vocabulary)
    assert len(vocabulary) > 10_000
    assert model.running_statistics.slot_count == 128
    assert sum(parameter.numel() for parameter in model.parameters()) < 300_000

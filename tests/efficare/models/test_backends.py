"""Tests the Numba and Triton backends against the PyTorch reference backend."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from efficare.data.collate import collate_stays
from tests.support.commands import build_import_blocker, run_subprocess
from tests.support.processes import REPOSITORY
from tests.support.reference_paper import assert_same_outputs_and_gradients
from tests.support.stays import OUTPUT_COUNT, make_tiny_network, make_tiny_stays, make_tiny_vocabulary

STAY_STRATEGIES = (st.lists(st.floats(0.1, 30), min_size=1, max_size=5), st.floats(0, 6), st.integers(0, 1000))


@given(*STAY_STRATEGIES)
def test_numba_matches_torch_on_requested_outputs(preset, hours, events_per_hour, seed):
    model = make_tiny_network(preset)
    stays, events = make_tiny_stays(hours, seed, events_per_hour)
    batch = collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts)
    output_counts = np.random.default_rng(seed).choice([0, 1, 12, OUTPUT_COUNT], len(batch.hour))
    mask = torch.from_numpy(np.arange(OUTPUT_COUNT) < output_counts[:, None])
    assert_same_outputs_and_gradients(
        model, model(batch, output_counts, "numba"), model(batch, output_counts, "torch"), mask
    )


def test_numba_matches_torch_on_gate_gradients(preset):
    model = make_tiny_network(preset)
    stay, events = make_tiny_stays([20])
    batch = collate_stays(stay.take([0, 0]), events * 2, make_tiny_vocabulary(), np.array([20, 20]))
    batch = replace(batch, gate=torch.rand(len(batch.token), requires_grad=True))
    output_counts = OUTPUT_COUNT * (batch.hour == 19)
    outputs = (model(batch, output_counts.numpy(), backend)[19::20, 12] for backend in ("torch", "numba"))
    gradients = [torch.autograd.grad(output.sum(), batch.gate)[0] for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("ablation", "field_name"), [("demographics", "demographics"), ("time", "distinct_hours")])
def test_ablated_input_does_not_affect_outputs(preset, ablation, field_name):
    stays, events = make_tiny_stays([9, 20])
    batch = collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts)
    output_counts = np.full(29, OUTPUT_COUNT)
    changed = replace(batch, **{field_name: getattr(batch, field_name) + 1})
    for model, is_equal_expected in ((make_tiny_network(preset), False), (make_tiny_network(preset, ablation), True)):
        assert torch.equal(model(batch, output_counts), model(changed, output_counts)) == is_equal_expected


def test_max_only_pooling_is_invariant_to_duplicate_events():
    stays, events = make_tiny_stays([9, 20])
    doubled = [stay.take(np.repeat(np.arange(len(stay.hour)), 2)) for stay in events]
    batches = [
        collate_stays(stays, inputs, make_tiny_vocabulary(), stays.bucket_counts) for inputs in (events, doubled)
    ]
    for ablations, is_equal_expected in (((), False), (("averages",), True)):
        model = make_tiny_network("paper", *ablations)
        outputs = [model(batch, np.full(29, OUTPUT_COUNT)) for batch in batches]
        assert torch.allclose(*outputs) == is_equal_expected


def test_torch_backward_pass_does_not_use_index_put(preset):
    model = make_tiny_network(preset)
    stays, events = make_tiny_stays([9, 20])
    outputs = model(
        collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts), np.full(29, OUTPUT_COUNT), "torch"
    )
    with torch.profiler.profile() as profile:
        outputs.sum().backward()
    operations = {event.name for event in profile.events()}
    assert "aten::index_add_" in operations
    assert not [name for name in operations if "index_put" in name]


@pytest.mark.slow
def test_triton_matches_torch_in_interpreter_mode():
    assert "agree" in run_subprocess(
        sys.executable, "-m", "tests.support.triton_checks", "run", cwd=REPOSITORY, TRITON_INTERPRET="1"
    )


@pytest.mark.slow
def test_triton_compiles_for_sm_80_and_sm_90(tmp_path):
    output = run_subprocess(
        sys.executable, "-m", "tests.support.triton_checks", "compile", cwd=REPOSITORY, TRITON_CACHE_DIR=str(tmp_path)
    )
    assert output.count("bytes for sm_80") == output.count("bytes for sm_90") == 6


def test_gpu_benchmark_imports_with_minimal_dependencies():
    blocked = [
        "pandas",
        "scipy",
        "sklearn",
        "rich",
        "tyro",
        "filelock",
        "mlflow",
        "pyspark",
        "petastorm",
        "captum",
        "msgspec",
    ]
    script = build_import_blocker(blocked) + "import benchmarks.gpu; print('imported')"
    assert "imported" in run_subprocess(sys.executable, "-c", script, cwd=REPOSITORY)

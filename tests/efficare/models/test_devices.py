import os

import pandas as pd
import pytest
import torch

from efficare import InputError
from efficare.data.collate import collate_stays
from efficare.models.devices import CPU, select_backend, select_device
from efficare.models.kernels import backends
from tests.support.commands import get_error_message, read_output, run_predict, run_subprocess
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import MimicBuilder
from tests.support.processes import REPOSITORY
from tests.support.stays import make_tiny_network, make_tiny_stays, make_tiny_vocabulary

skip_if_gpu_available = pytest.mark.skipif(torch.cuda.is_available(), reason="a usable GPU is available")


@skip_if_gpu_available
@pytest.mark.parametrize("has_driver", [False, True])
def test_auto_device_falls_back_to_cpu_if_gpu_is_unusable(monkeypatch, capsys, has_driver):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
    assert select_device("auto") == CPU
    assert "the GPU is not usable" in read_output(capsys)
    with pytest.raises(InputError, match="--device cpu"):
        select_device("cuda")


@skip_if_gpu_available
def test_cuda_and_triton_flags_are_rejected_without_gpu(small, tmp_path):
    assert "needs a usable GPU" in get_error_message("train", "--dataset", small, "--run", tmp_path, "--device", "cuda")
    assert "needs a usable GPU" in get_error_message(
        "train", "--dataset", small, "--run", tmp_path, "--backend", "triton"
    )


@pytest.mark.slow
def test_triton_predictions_match_numba(build, train, tmp_path):
    mimic = MimicBuilder()
    for number in range(1, 21):
        mimic.add_stay(number, hours=6).add_event(number, 1, 211, 60 + number).add_event(number, 2, 211, 90 - number)
    dataset = build(mimic.write(tmp_path / "raw"))
    model = train(dataset, "--epochs", 1, "--backend", "torch") / "model"
    expected = run_predict(model, dataset, tmp_path / "numba.parquet")
    flags = ["--model", model, "--dataset", dataset, "--out", tmp_path / "triton.parquet"]
    # Triton's interpreter is not thread-safe.
    single_core_prefix = ["taskset", "-c", min(os.sched_getaffinity(0))]
    assert "Using Triton's kernels" in run_subprocess(
        *single_core_prefix, "efficare", "predict", *flags, TRITON_INTERPRET="1"
    )
    actual = pd.read_parquet(tmp_path / "triton.parquet").set_index(["stay_id", "hour"]).sort_index()
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def test_triton_is_rejected_if_outputs_differ_from_torch(monkeypatch, capsys):
    def get_faulty_operations(backend):
        reference = backends.get_operations("torch")
        return (
            reference._replace(pool=lambda *inputs: 2 * reference.pool(*inputs)) if backend == "triton" else reference
        )

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("efficare.models.events.get_operations", get_faulty_operations)
    stays, events = make_tiny_stays([9, 20])
    batch = collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts)
    assert select_backend("auto", make_tiny_network("paper"), lambda: batch) == "torch"
    assert "failed their check" in read_output(capsys)
    with pytest.raises(InputError, match="--backend torch"):
        select_backend("triton", make_tiny_network("paper"), lambda: batch)


@skip_if_gpu_available
def test_device_flag_applies_to_reports_and_to_datasets_with_corrections(build, tmp_path):
    tables = make_export(12)
    events = tables["events"].assign(event_id=lambda rows: rows.index)
    tables["events"] = pd.concat([events, events[:1].assign(value=99, available_at=get_time(9))])
    dataset = build(write_csvs(tmp_path, tables))
    model = REPOSITORY / "tests/data/format-2/run/model"
    for command in ("report", "evaluate", "predict"):
        assert "needs a usable GPU" in get_error_message(
            command, "--model", model, "--dataset", dataset, "--device", "cuda"
        )

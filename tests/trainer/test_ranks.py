import shutil

import pandas as pd
import pytest
import torch

from efficare.distributed import ProcessGroup
from tests.support.commands import read_directory, read_history, read_json, run_command, run_subprocess
from tests.support.one_step import run_train_steps
from tests.support.processes import REPOSITORY

TIMEOUT = 10
LAUNCHERS = {
    "horovodrun": (["horovodrun", "-np", 3, "--gloo-timeout-seconds", TIMEOUT, "python"], TIMEOUT + 3),
    "torchrun": (["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 3], 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_distributed_step_matches_single_process_and_heartbeat_prevents_timeout(launcher, tmp_path):
    gradients, _ = run_train_steps(ProcessGroup())
    command, main_process_seconds = LAUNCHERS[launcher]
    run_subprocess(*command, "-m", "tests.support.one_step", tmp_path, main_process_seconds, cwd=REPOSITORY)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    torch.testing.assert_close(results[0][0], gradients, atol=2e-4, rtol=1e-3)
    assert all(torch.equal(weights, results[0][1]) for _, weights, _ in results)
    assert {address for *_, addresses in results for address in addresses} == {"127.0.0.1"}


def test_multithreaded_step_matches_single_thread():
    torch.testing.assert_close(
        run_train_steps(ProcessGroup(), threads=3), run_train_steps(ProcessGroup()), atol=2e-4, rtol=1e-3
    )


def test_seed_reproduces_multithreaded_run(train, small, preset, monkeypatch):
    monkeypatch.setattr("trainer.dataloader.MIN_STAYS_PER_THREAD", 4)
    first, second, single_thread = (
        read_history(train(small, "--preset", preset, "--threads", threads)) for threads in (3, 3, 1)
    )
    assert first[-1]["loss"] == second[-1]["loss"] != single_thread[-1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "command"), [("horovodrun", "predict"), ("torchrun", "evaluate")])
def test_distributed_scoring_matches_single_process(launcher, command, train, small, tmp_path):
    flags = [command, "--model", train(small) / "model", "--dataset", small, "--split", "all", "--out"]
    run_command(*flags, tmp_path / "single_process")
    script_command = LAUNCHERS[launcher][0]
    launch_command = script_command[:3] if launcher == "horovodrun" else [*script_command, "--no-python"]
    assert run_subprocess(*launch_command, "efficare", *flags, tmp_path / "distributed").count("Wrote") == 1
    if command == "predict":
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / "distributed"), pd.read_parquet(tmp_path / "single_process")
        )
    else:
        assert read_directory(tmp_path / "distributed") == read_directory(tmp_path / "single_process")


@pytest.mark.slow
def test_ranks_reject_different_models_and_use_main_process_cohort(train, small, resplit, tmp_path):
    """Each rank has a separate run directory, as it would on a separate host."""
    run = train(small)
    for rank in ("0", "1"):
        shutil.copytree(run, tmp_path / rank)
    (tmp_path / "1/training-patients.parquet").unlink()
    command = f"efficare evaluate --model $RANK/model --dataset {resplit} --tracking-uri sqlite:///$RANK.db --out out"
    launch_command = [*LAUNCHERS["torchrun"][0][:-1], 2, "--no-python", "bash", "-c", command]
    run_subprocess(*launch_command, cwd=tmp_path)
    run_command("evaluate", "--model", run / "model", "--dataset", resplit, "--out", tmp_path / "single_process")
    assert "share an id with the model's training patients and are excluded" in " ".join(
        read_json(tmp_path / "out/metrics.json")["caveats"]
    )
    assert read_directory(tmp_path / "out/predictions") == read_directory(tmp_path / "single_process/predictions")

    shutil.copytree(train(small, "--seed", 1), tmp_path / "1", dirs_exist_ok=True)
    assert "differs between hosts" in run_subprocess(*launch_command, cwd=tmp_path, fails=True)

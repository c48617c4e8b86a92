"""Multi-host training, and fault injection: killed processes, signals, a full disk and a server outage."""

import os
import shutil
import signal
from contextlib import ExitStack

import psutil
import pytest

from efficare import load_model
from efficare.artifacts import tracking
from efficare.artifacts.bundle import load_bundle
from efficare.utils.outputs import get_permission_bits
from tests.support.commands import (
    get_error_message,
    read_directory,
    read_history,
    read_json,
    run_command,
    run_subprocess,
)
from tests.support.processes import REPOSITORY
from tests.support.servers import find_free_port, start_process, wait_until


def build_train_flags(dataset, run, epochs):
    return [
        "--dataset",
        dataset,
        "--run",
        run,
        "--embeddings",
        "random",
        "--patience",
        0,
        "--epochs",
        epochs,
        "--batch-size",
        8,
    ]


def count_completed_epochs(run):
    return (run / "history.jsonl").read_text().count("\n") if (run / "history.jsonl").exists() else 0


@pytest.fixture
def two_hosts(require_programs):
    require_programs("ip", root=True)
    names = [f"efficare{os.getpid() % 10000}{suffix}" for suffix in "ab"]
    with ExitStack() as cleanup:
        for name in names:
            run_subprocess("ip", "netns", "add", name)
            cleanup.callback(run_subprocess, "ip", "netns", "delete", name)
        run_subprocess(
            "ip", "link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1]
        )
        for host_number, name in enumerate(names, 1):
            run_subprocess("ip", "-n", name, "address", "add", f"10.0.0.{host_number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                run_subprocess("ip", "-n", name, "link", "set", device, "up")
        yield names


def test_two_host_training_gives_identical_weights_and_resumes_on_one_host(two_hosts, small, tmp_path):
    launch = ["torchrun", "--nnodes", 2, "--master-addr", "10.0.0.1"]
    script = ["-m", "--", "trainer.train", *build_train_flags(small, tmp_path, 2)]
    with ExitStack() as cleanup:
        hosts = [
            cleanup.enter_context(
                start_process(
                    "ip", "netns", "exec", name, *launch, "--node-rank", rank, *script, GLOO_SOCKET_IFNAME="wire"
                )
            )
            for rank, name in enumerate(two_hosts)
        ]
        assert [host.wait(200) for host in hosts] == [0, 0], hosts[0].read_log() + hosts[1].read_log()
        assert "The 2 ranks hold identical weights" in hosts[0].read_log()
    run_command("train", *build_train_flags(small, tmp_path, 3), "--resume")
    assert [record["epoch"] for record in read_history(tmp_path)] == [1, 2, 3]


@pytest.mark.parametrize(
    "launcher",
    [
        ["horovodrun", "-np", 2, "python", "-m"],
        ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "--"],
    ],
)
def test_killed_rank_terminates_job(launcher, small, tmp_path):
    with start_process(*launcher, "trainer.train", *build_train_flags(small, tmp_path, 10_000)) as job:
        wait_until(lambda: count_completed_epochs(tmp_path))
        descendants = psutil.Process(job.pid).children(recursive=True)
        [child for child in descendants if "1" in (child.environ().get("RANK"), child.environ().get("HOROVOD_RANK"))][
            -1
        ].kill()
        assert job.wait(30) != 0
        assert "SIGKILL" in job.read_log() or "137" in job.read_log()


def test_killed_run_resumes_to_same_weights_and_concurrent_writer_is_rejected(small, resplit, tmp_path):
    run_command("train", *build_train_flags(small, tmp_path / "uninterrupted", 25), "--resume")
    for epochs in (2, 9):
        with start_process("efficare", "train", *build_train_flags(small, tmp_path / "run", 25), "--resume") as job:
            wait_until(lambda epochs=epochs: count_completed_epochs(tmp_path / "run") >= epochs)
            assert "another command is writing" in get_error_message(
                "train", *build_train_flags(small, tmp_path / "run", 25)
            )
            assert job.poll() is None
    assert "cannot resume: dataset=" in get_error_message(
        "train", *build_train_flags(resplit, tmp_path / "run", 25), "--resume"
    )
    run_command("train", *build_train_flags(small, tmp_path / "run", 25), "--resume")
    assert load_bundle(tmp_path / "run/model").fingerprint == load_bundle(tmp_path / "uninterrupted/model").fingerprint
    assert [record["loss"] for record in read_history(tmp_path / "run")] == [
        record["loss"] for record in read_history(tmp_path / "uninterrupted")
    ]


def test_killed_build_preserves_previous_dataset(spark, small_raw, tmp_path):
    command = ["build", "--input", small_raw, "--dataset", tmp_path / "buckets"]
    run_command(*command)
    before = read_directory(tmp_path / "buckets")
    with start_process("efficare", *command, "--seed", 1):
        wait_until(lambda: any(tmp_path.glob(".*-new/events/*/*.parquet")))
        assert "another command is writing" in get_error_message(*command)
    assert read_directory(tmp_path / "buckets") == before
    run_command(*command)
    assert read_directory(tmp_path / "buckets") == before


def test_full_disk_preserves_dataset_checkpoint_and_model(require_programs, spark, small_raw, tmp_path):
    require_programs("mount", root=True)
    run_subprocess("mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", tmp_path)
    try:
        build = ["build", "--input", small_raw, "--dataset", tmp_path / "buckets"]
        run_command(*build)
        run_command("train", *build_train_flags(tmp_path / "buckets", tmp_path / "run", 1))
        before = read_directory(tmp_path)
        free_bytes = psutil.disk_usage(tmp_path).free
        (tmp_path / "filler").write_bytes(bytes(free_bytes - 200_000))
        for command in (build, ["train", *build_train_flags(tmp_path / "buckets", tmp_path / "run", 2), "--resume"]):
            assert "No space left" in get_error_message(*command)
        (tmp_path / "filler").unlink()
        assert read_directory(tmp_path) == before
    finally:
        run_subprocess("umount", "--lazy", tmp_path)


def test_training_completes_despite_tracking_server_outage(small, tmp_path):
    port = find_free_port()
    run = tmp_path / "run"
    serve = ["mlflow", "server", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///store.db"]
    options = {
        "port": port,
        "cwd": tmp_path,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = ["train", *build_train_flags(small, run, 20), "--tracking-uri", f"http://127.0.0.1:{port}"]
    with ExitStack() as cleanup:
        with start_process(*serve, **options):
            job = cleanup.enter_context(start_process("efficare", *command))
            wait_until(lambda: count_completed_epochs(run) >= 2)
        assert job.wait(120) != 0
        assert "--resume will register it" in job.read_log()
    assert (count_completed_epochs(run), load_model(run / "model").tasks[0]) == (20, "in-hospital-mortality")
    with start_process(*serve, **options):
        run_command(*command, "--resume")
        with tracking.connect_to_mlflow(command[-1]) as mlflow:
            run_id = read_json(run / "model/model.json")["training"]["run_id"]
            client = mlflow.MlflowClient()
            assert len(client.get_metric_history(run_id, "loss")) == 20
            assert client.get_model_version("efficare", "1").run_id == run_id


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_terminates_fasttext_and_removes_corpus(small, tmp_path, signal_number):
    dataset = shutil.copytree(small, tmp_path / "buckets", ignore=lambda *_: ["vectors"])
    (tmp_path / "temporary").mkdir()
    command = ["efficare", "train", "--dataset", dataset, "--run", tmp_path / "run"]
    # Restore SIGINT, which is ignored if pytest runs as a shell's background job.
    with start_process("env", "--default-signal=INT", *command, TMPDIR=str(tmp_path / "temporary")) as job:
        process = psutil.Process(job.pid)
        (child,) = wait_until(lambda: [child for child in process.children() if "skipgram" in str(child.cmdline())])
        child.suspend()  # simulates a long training run
        assert any(tmp_path.rglob("corpus.txt"))
        job.send_signal(signal_number)
        assert job.wait(20) == 128 + signal_number
        assert not child.is_running()
    assert not any(tmp_path.rglob("corpus.txt"))


def test_terminated_build_removes_patient_data_and_shuffle_directory_is_private(small_raw, tmp_path):
    (tmp_path / "temporary").mkdir()
    command = ["efficare", "build", "--input", small_raw, "--dataset", tmp_path / "out/buckets"]
    with start_process(*command, TMPDIR=str(tmp_path / "temporary")) as job:
        shuffle_file, *_ = wait_until(lambda: list(tmp_path.glob("out/.*-new/shuffle-*/*/*/shuffle_*")))
        assert get_permission_bits(shuffle_file.parents[2]) == 0o700
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM
    assert [path.name for path in (tmp_path / "out").rglob("*") if not path.name.endswith("-lock")] == []


def test_read_only_install_loads_model(require_programs, train, small, tmp_path):
    require_programs("unshare", "mount", root=True)
    install = shutil.copytree(REPOSITORY / "efficare", tmp_path / "install/efficare", ignore=lambda *_: ["__pycache__"])
    program = f"import efficare; print(efficare.__file__, efficare.load_model('{train(small)}/model').tasks)"
    script = f'mount --bind -o ro {install.parent} {install.parent} && cd {install.parent} && python -c "{program}"'
    output = run_subprocess("unshare", "--mount", "sh", "-c", script, HOME=str(install), XDG_CACHE_HOME=str(install))
    assert str(install) in output
    assert "in-hospital-mortality" in output

"""The files in infra/ pass their linters, and the compose file's services work as plain processes."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from upath import UPath

from tests.support.commands import read_json, run_predict, run_subprocess
from tests.support.processes import REPOSITORY
from tests.support.servers import find_free_port, start_process, wait_until

INFRA = REPOSITORY / "infra"
SECRETS = {name: secrets.token_hex(8) for name in ("DATABASE_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
COMPOSE = ["docker-compose", "-f", INFRA / "compose.yaml", "config", "--format", "json"]


def test_infra_files_pass_linters(require_programs):
    require_programs("shellcheck", "docker-compose")
    run_subprocess("shellcheck", *INFRA.glob("*.sh"), INFRA / "train.slurm", REPOSITORY / ".ci/run")
    run_subprocess("hadolint", *INFRA.glob("*Dockerfile"))
    assert "passed" in run_subprocess("kubernetes-validate", "--strict", INFRA / "kubernetes.yaml")
    assert "required variable" in run_subprocess(*COMPOSE, fails=True, DATABASE_PASSWORD="")
    services = json.loads(run_subprocess(*COMPOSE, **SECRETS))["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    assert len([service for service in services if "build" in service and service.get("image") == "efficare:cpu"]) == 1


@pytest.fixture(scope="module")
def services(require_programs):
    """Start the compose services on loopback, and yield the environment variables for their clients."""
    require_programs("docker-compose", "minio", "postgres")
    ports = {default_port: find_free_port() for default_port in ("5000", "5432", "9000")}
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        text = re.sub(r"\b(5000|5432|9000)\b", lambda match: str(ports[match[1]]), run_subprocess(*COMPOSE, **SECRETS))
        text = re.sub(r"(?<=[/@])(objects|mlflow|database)(?=:\d{5}\b)|0\.0\.0\.0", "127.0.0.1", text)
        config = json.loads(text.replace(" /data", f" {directory}/objects"))["services"]
        database, objects, mlflow = (config[name] for name in ("database", "objects", "mlflow"))

        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        (directory / "password").write_text(database["environment"]["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(directory, user)
        initdb = [
            "initdb",
            "-D",
            "db",
            "-U",
            database["environment"]["POSTGRES_USER"],
            "-A",
            "scram-sha-256",
            "--pwfile=password",
        ]
        subprocess.run(initdb, cwd=directory, user=user, check=True, capture_output=True)
        single_user_command = ["postgres", "--single", "-D", "db", "postgres"]
        subprocess.run(
            single_user_command,
            input=b"create database mlflow",
            cwd=directory,
            user=user,
            check=True,
            capture_output=True,
        )
        postgres = ["postgres", "-D", "db", "-h", "127.0.0.1", "-p", ports["5432"], "-k", directory]
        cleanup.enter_context(start_process(*postgres, port=ports["5432"], cwd=directory, user=user))
        cleanup.enter_context(
            start_process(*objects["entrypoint"], *objects["command"], port=ports["9000"], **objects["environment"])
        )
        environment = mlflow["environment"] | {"MLFLOW_DISABLE_TELEMETRY": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        server = start_process(
            *mlflow["command"],
            port=ports["5000"],
            cwd=directory,
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            **environment,
        )
        server = cleanup.enter_context(server)
        wait_until(lambda: "startup complete" in server.read_log())
        yield environment


def test_pipeline_runs_on_object_store_and_tracking_server(services, small_raw, small, tmp_path, monkeypatch):
    for name, value in services.items():
        monkeypatch.setenv(name, value)
    bucket = UPath("s3://efficare/", use_listings_cache=False)
    dataset = "s3://efficare/buckets"
    bucket.fs.put(str(small_raw), "efficare/raw", recursive=True)
    build = ["efficare", "build", "--input", "s3://efficare/raw", "--dataset", dataset]
    run_subprocess(*build)
    assert read_json(bucket / "buckets/manifest.json") == read_json(small / "manifest.json")
    assert "never replaced" in run_subprocess(*build, fails=True)

    run_subprocess("efficare", "train", "--dataset", dataset, "--epochs", 1, "--token-budget", 20_000, cwd=tmp_path)
    assert list((bucket / "mlflow").rglob("weights.safetensors"))
    bucket.fs.put(str(tmp_path / "runs/latest/model"), "efficare/model", recursive=True)
    expected = run_predict(tmp_path / "runs/latest/model", small, tmp_path / "rows.parquet")
    for model in ("s3://efficare/model", "models:/efficare/1"):
        pd.testing.assert_frame_equal(run_predict(model, dataset, tmp_path / "rows.parquet"), expected)
    run_subprocess(
        "efficare",
        "explain",
        "--model",
        "s3://efficare/model",
        "--dataset",
        dataset,
        "--out",
        "s3://efficare/explanation",
        "--master",
        "local[2]",
        "--pages",
        1,
    )
    assert {path.name for path in (bucket / "explanation").iterdir()} == {
        "attributions.parquet",
        "stays.parquet",
        "explanation.json",
        "index.html",
        "pages",
    }


def test_invalid_credentials_error_suggests_checking_credentials(services, small_raw, tmp_path):
    environment = services | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    for command in (
        ["build", "--input", "s3://efficare/raw"],
        ["build", "--input", small_raw, "--dataset", "s3://efficare/new"],
        ["labels", "--dataset", "s3://efficare/buckets"],
    ):
        assert "check the credentials" in run_subprocess("efficare", *command, cwd=tmp_path, fails=True, **environment)

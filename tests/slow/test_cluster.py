"""A standalone Spark master with two workers."""

import pandas as pd
import psutil
import pytest

from tests.support.commands import read_directory, run_command, run_subprocess
from tests.support.processes import REPOSITORY
from tests.support.servers import find_free_port, start_process, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    port = find_free_port()
    directory = tmp_path_factory.mktemp("spark")
    with start_process(REPOSITORY / "infra/spark_standalone.sh", directory, port, port=port) as process:
        wait_until(lambda: process.read_log().count("Successfully registered") == 2)
        yield f"spark://127.0.0.1:{port}", process, directory


def test_cluster_build_with_killed_executor_equals_local_build(cluster, small_raw, small, tmp_path):
    (master, workers, directory) = cluster
    dataset = tmp_path / "buckets"
    command = ["spark-submit", "--master", master, REPOSITORY / "spark_jobs/build_buckets.py"]
    with start_process(*command, "--input", small_raw, "--dataset", dataset, SPARK_LOCAL_IP="127.0.0.1") as build:
        wait_until(lambda: any(tmp_path.glob(".*-new/events/*/*.parquet")) or build.poll() is not None)
        descendants = psutil.Process(workers.pid).children(recursive=True)
        next(child for child in descendants if "CoarseGrainedExecutorBackend" in str(child.as_dict(["cmdline"]))).kill()
        assert build.wait(200) == 0, build.read_log()
    assert len(list(directory.glob("worker-*/app-*/*"))) == 3, "expected a replacement for the killed executor"
    assert read_directory(dataset) == {
        path: content for path, content in read_directory(small).items() if "vectors" not in path.parts
    }


def test_cluster_attribution_equals_local_attribution(cluster, small, train, tmp_path):
    flags = ["--model", train(small) / "model", "--dataset", small, "--pages", 0]
    run_command("explain", *flags, "--out", tmp_path / "local")
    command = ["spark-submit", "--master", cluster[0], REPOSITORY / "spark_jobs/attribute.py"]
    run_subprocess(*command, *flags, "--out", tmp_path / "cluster", SPARK_LOCAL_IP="127.0.0.1")
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(tmp_path / name / "attributions.parquet") for name in ("local", "cluster"))
    )

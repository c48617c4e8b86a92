import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from efficare.artifacts import tracking
from efficare.cli.command import parse_config
from spark_jobs import pipeline
from spark_jobs.session import open_spark_runner
from tests.support.commands import run_command
from tests.support.serial_runner import open_serial_runner
from trainer.config import TrainConfig
from trainer.experiments import crossval
from trainer.run import run_training

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A worker runs a whole file, so its fixtures are built once. The Spark tests also share one JVM.
        item.add_marker(pytest.mark.xdist_group("spark" if item.path.parent.name == "spark_jobs" else item.path.stem))
        if item.path.parent.name == "slow":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def tracking_uri(tmp_path_factory):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"
    os.chdir(tmp_path_factory.mktemp("artifacts"))
    return os.environ["MLFLOW_TRACKING_URI"]


@contextmanager
def use_runner(open_runner):
    with pytest.MonkeyPatch.context() as patch:
        for module in (pipeline, crossval):
            patch.setattr(module, "open_spark_runner", open_runner)
        yield


@pytest.fixture(scope="session", autouse=True)
def serial_runner():
    with use_runner(open_serial_runner):
        yield


@pytest.fixture(scope="session")
def spark_session(tmp_path_factory):
    """One session for all tests of this process, so that the JVM starts once."""
    with open_spark_runner(None, 2, tmp_path_factory.mktemp("spark")):
        yield


@pytest.fixture
def spark(spark_session):
    """Run the test's builds on Spark."""
    with use_runner(open_spark_runner):
        yield


@pytest.fixture(scope="session")
def open_data():
    if not os.environ.get("EFFICARE_TEST_DATA"):
        pytest.skip("EFFICARE_TEST_DATA is not set")
    return Path(os.environ["EFFICARE_TEST_DATA"])


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def build(raw, *flags):
        dataset = tmp_path_factory.mktemp("built") / "buckets"
        run_command("build", "--input", raw, "--dataset", dataset, *flags)
        return dataset

    return build


@pytest.fixture(scope="session")
def train(tmp_path_factory, tracking_uri):
    parent_run_id = cache(lambda: tracking.start_run(tracking_uri, "tests", {}))

    def train(dataset, *flags, register=False):
        """Return the run directory. Without `register`, train as an experiment does, which skips the registry."""
        run = tmp_path_factory.mktemp("run")
        flags = ["--dataset", dataset, "--run", run, "--embeddings", "random", "--epochs", 2, *flags]
        if register:
            run_command("train", *flags)
        else:
            run_training(parse_config("train", {"train": TrainConfig}, list(map(str, flags))), parent_run_id())
        return run

    return train


@pytest.fixture(scope="session")
def small_raw(tmp_path_factory):
    raw = tmp_path_factory.mktemp("small") / "raw"
    run_command("synth", "--out", raw, "--patients", 100, "--no-gzip")
    return raw


@pytest.fixture(scope="session")
def small(build, small_raw):
    return build(small_raw)


@pytest.fixture(scope="session")
def resplit(build, small_raw):
    return build(small_raw, "--seed", 2)


@pytest.fixture(scope="session")
def demo_iii(build, open_data):
    return build(open_data / "data/mimic-iii-demo", "--splits", open_data / "data/benchmark-splits")


@pytest.fixture(scope="session")
def physionet(build, open_data):
    return build(open_data / "data/physionet-2012", "--splits", open_data / "data/physionet-2012/splits.csv")


@pytest.fixture(scope="session", params=["default", "paper"])
def preset(request):
    return request.param


@pytest.fixture(scope="session")
def model(train, small, preset):
    return train(small, "--preset", preset, register=True) / "model"

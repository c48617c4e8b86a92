import io
import tarfile

import numpy as np
import pandas as pd
import pytest

from efficare.adapters.physionet2019 import COLUMNS
from efficare.data.dataset import Dataset
from efficare.io.sources import iter_text_files
from efficare.tasks.metrics import BootstrapMetrics, compute_utility, find_best_threshold
from efficare.tasks.registry import load_dataset_tasks
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_stays_table,
    run_command,
    run_evaluate,
)


def write_record(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = pd.DataFrame({"Age": 100, "Gender": 0, "Unit1": 1, "HospAdmTime": -2.5} | columns).reindex(columns=COLUMNS)
    rows.to_csv(path, sep="|", index=False, na_rep="NaN")


def test_rows_are_available_and_sampled_at_iculos_in_directory_and_archive(build, tmp_path):
    directory = tmp_path / "unpacked/training"
    write_record(
        directory / "training_setA/p000001.psv", ICULOS=[3, 4], HR=[80, None], Lactate=[None, 2.5], SepsisLabel=[0, 1]
    )
    write_record(directory / "training_setB/p100001.psv", ICULOS=[1], HR=[70], SepsisLabel=[0])
    with tarfile.open(tmp_path / "training.tar.gz", "w:gz") as archive:
        archive.add(directory, "training")
    dataset = build(directory.parent)
    assert {read_fingerprint(build(path)) for path in (tmp_path, tmp_path / "training.tar.gz", directory)} == {
        read_fingerprint(dataset)
    }

    stays = read_stays_table(dataset)
    assert stays.loc["p000001", ["patient_id", "age", "sex", "hours"]].tolist() == ["p000001", 90, "F", 4]
    assert stays.site.tolist() == ["A", "B"]
    events = read_events_table(dataset).query("stay_id == 'p000001'")
    assert events[["available", "name", "value"]].values.tolist() == [
        [0, "HospAdmTime", -2.5],
        [0, "Unit1", 1],
        [3 * 3600, "HR", 80],
        [4 * 3600, "Lactate", 2.5],
    ]
    assert read_json(dataset / "manifest.json")["tasks"] == ["sepsis"]
    run_command("labels", "--dataset", dataset, "--out", tmp_path / "labels")
    labels = pd.read_csv(tmp_path / "labels/sepsis.csv").drop(columns="split")
    assert labels.values.tolist() == [["p000001", 3, 0], ["p000001", 4, 1], ["p100001", 1, 0]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"HR": [80, "high"]}, "expected 41 pipe-separated numbers"),
        ({"ICULOS": [2, 2]}, "ICULOS"),
        ({"SepsisLabel": [0, 2]}, "SepsisLabel"),
    ],
)
def test_invalid_row_error_includes_file_and_line(tmp_path, columns, expected):
    write_record(tmp_path / "raw/p000007.psv", **{"ICULOS": [1, 2], "SepsisLabel": 0} | columns)
    message = get_error_message("build", "--input", tmp_path / "raw", "--dataset", tmp_path / "built")
    assert f"p000007.psv, line 3: {expected}" in message


def test_best_threshold_maximizes_utility():
    risk = np.linspace(0, 1, 5001)
    assert find_best_threshold(np.where(risk > 0.3, 1, -0.05), risk) == 0.3


@pytest.fixture(scope="module")
def challenge_dataset(build, open_data):
    return build(open_data / "data/physionet-2019")


@pytest.mark.slow
def test_utility_matches_challenge_reference_values(challenge_dataset, open_data):
    dataset = Dataset(challenge_dataset)
    stays = dataset.get_stay_arrays("all")
    (task,) = load_dataset_tasks(dataset)
    samples = task.get_samples(stays)
    assert (len(stays), len(samples.hour), np.isfinite(task.get_onset_hours(stays)).sum()) == (40_336, 1_552_210, 2932)

    files = dict(iter_text_files(open_data / "data/physionet-2019/training.tar.gz", ".psv"))
    text = b"".join(files[f"{stay}.psv"].partition(b"\n")[2] for stay in dataset.all_stays["stay_id"].to_pylist())
    rows = pd.read_csv(io.BytesIO(text), sep="|", names=COLUMNS, usecols=["HR", "ICULOS"])
    gain = task.compute_alarm_gains(stays, samples)
    actual = [
        compute_utility(BootstrapMetrics.unweighted(len(gain)), gain, np.array(alarm))[0]
        for alarm in (True, rows.HR > 100, rows.ICULOS > 50)
    ]
    assert actual == pytest.approx([-0.597219, 0.024063, 0.281270], abs=1e-6)


@pytest.mark.slow
def test_sepsis_model_reaches_minimum_utility_with_validation_threshold(challenge_dataset, train, tmp_path):
    model = train(challenge_dataset) / "model"
    actual = run_evaluate(model, challenge_dataset, tmp_path)["sepsis"]
    assert actual["intervals"]["utility"][0] > 0.25
    assert actual["utility_threshold"] == read_json(model / "model.json")["calibration"]["utility_thresholds"]["sepsis"]
    assert set(actual["subgroups"]["site"]["groups"]) == {"A", "B"}

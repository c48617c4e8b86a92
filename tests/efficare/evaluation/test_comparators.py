"""`evaluate --against` with baselines and external score tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.support.commands import get_error_message, read_output, run_command, run_evaluate
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import write_splits

MORTALITY_TASK = "in-hospital-mortality"


@pytest.fixture(scope="module")
def model_and_dataset(build, train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("against")
    splits = write_splits(directory / "splits.csv", train=range(41, 81), val=range(81, 91), test=range(1, 41))
    dataset = build(write_csvs(directory / "raw", make_export(90)), "--splits", splits)
    return train(dataset, "--tasks", MORTALITY_TASK, "decompensation") / "model", dataset


def test_baselines_are_evaluated_and_written_in_model_format(model_and_dataset, tmp_path):
    result = run_evaluate(*model_and_dataset, tmp_path, "--against", "logistic", "boosting")["decompensation"]
    model_predictions = pd.read_csv(tmp_path / "predictions/decompensation.csv")
    for learner in ("logistic", "boosting"):
        baseline_predictions = pd.read_csv(tmp_path / f"predictions/{learner}/decompensation.csv")
        pd.testing.assert_frame_equal(
            baseline_predictions.drop(columns="prediction"), model_predictions.drop(columns="prediction")
        )
        auroc = roc_auc_score(baseline_predictions.y_true, baseline_predictions.prediction)
        assert result["comparisons"][learner]["difference"]["auroc"]["value"] == pytest.approx(result["auroc"] - auroc)
    assert "difference" not in result
    run_evaluate(*model_and_dataset, tmp_path)
    assert not list(tmp_path.glob("predictions/*/*.csv"))


def test_external_scores_are_compared_on_common_samples(model_and_dataset, tmp_path, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Stay ID": [*range(101, 131), 999], "APACHE II": rng.integers(5, 40, 31)})
    table["risk"] = np.where(table.index < 20, rng.random(31).round(2), np.nan)
    table.assign(remarks="seen").to_csv(tmp_path / "scores.csv", index=False, sep=";", decimal=",")
    result = run_evaluate(*model_and_dataset, tmp_path, "--against", tmp_path / "scores.csv")[MORTALITY_TASK][
        "comparisons"
    ]
    assert "30 predictions" in read_output(capsys)
    joined = pd.read_csv(tmp_path / f"predictions/{MORTALITY_TASK}.csv").merge(
        table, left_on="stay", right_on="Stay ID"
    )
    for name, rows in (("APACHE II", joined), ("risk", joined.dropna())):
        assert result[name]["samples"] == len(rows)
        assert result[name]["theirs"]["auroc"]["value"] == pytest.approx(roc_auc_score(rows.y_true, rows[name]))
        assert result[name]["ours"]["auroc"]["value"] == pytest.approx(roc_auc_score(rows.y_true, rows.prediction))
    assert ["brier" in result[name]["difference"] for name in ("APACHE II", "risk")] == [False, True]


def test_external_score_time_rounds_up_to_next_hour(model_and_dataset, tmp_path):
    stay = np.arange(101, 141)
    died = stay % 2
    rows = [
        {"time": get_time(47.2), "news": 1 - died},
        {"time": get_time(47.6), "news": died},
        {"time": get_time(48.1), "news": 1 - died},
    ]
    pd.concat([pd.DataFrame({"stay_id": stay, **row}) for row in rows]).to_parquet(tmp_path / "news.parquet")
    result = run_evaluate(*model_and_dataset, tmp_path, "--against", tmp_path / "news.parquet")
    assert result[MORTALITY_TASK]["comparisons"]["news"]["theirs"]["auroc"]["value"] == 1
    assert result["decompensation"]["comparisons"]["news"]["samples"] == 80


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stay_id,sofa\n101,3\n101,4\n", "line 3: a second sofa for the same stay"),
        ("stay_id,sofa\n102,3\n101,high\n", "line 3: sofa is not a number"),
        ("stay_id,sofa\n101,3\n102,-99\n", "line 3: sofa may be a missing-value code"),
        ("stay_id,sofa\n7,3\n", "none of the dataset's stays"),
        ("stay_id,sofa\n150,3\n", "no value for any evaluated sample"),
        ("stay_id,hour\n101,3\n", "no column of scores"),
        ("stay,sofa\n101,3\n", "no column stay_id"),
    ],
)
def test_invalid_score_table_is_rejected(model_and_dataset, tmp_path, content, message):
    (tmp_path / "scores.csv").write_text(content)
    command = [
        "evaluate",
        "--model",
        model_and_dataset[0],
        "--dataset",
        model_and_dataset[1],
        "--out",
        tmp_path,
        "--against",
    ]
    assert message in get_error_message(*command, tmp_path / "scores.csv")
    assert "one of: logistic, boosting" in get_error_message(*command, "bosting")


def test_label_file_time_accepts_duration(model_and_dataset, tmp_path):
    stay = np.arange(101, 191)
    pd.DataFrame({"stay_id": stay, "time": pd.Timedelta(hours=7.5), "label": stay % 3 == 0}).to_parquet(
        tmp_path / "labels.parquet"
    )
    run_command("task", "thirds", "--labels", tmp_path / "labels.parquet", "--dataset", model_and_dataset[1])
    assert set(pd.read_parquet(model_and_dataset[1] / "tasks/thirds/labels.parquet").sample_hour) == {7}


def test_score_is_compared_only_on_its_task_and_from_its_first_hour(model_and_dataset, tmp_path):
    pd.DataFrame({"stay_id": range(101, 141), "apache": np.arange(40) % 7}).to_csv(tmp_path / "apache.csv", index=False)
    flags = ["--against", tmp_path / "apache.csv"]
    result = run_evaluate(*model_and_dataset, tmp_path, *flags)
    assert ["comparisons" in result[task] for task in (MORTALITY_TASK, "decompensation")] == [True, False]
    result = run_evaluate(*model_and_dataset, tmp_path, *flags, "--score-task", "decompensation")
    hours = pd.read_csv(tmp_path / "predictions/decompensation.csv").period_length
    assert "comparisons" not in result[MORTALITY_TASK]
    assert result["decompensation"]["comparisons"]["apache"]["samples"] == (hours >= 24).sum() < len(hours)
    command = [
        "evaluate",
        "--model",
        model_and_dataset[0],
        "--dataset",
        model_and_dataset[1],
        "--out",
        tmp_path,
        *flags,
    ]
    assert "from first_hour=49" in get_error_message(*command, "--score-hour", 49)
    assert "no such binary or regression task" in get_error_message(*command, "--score-task", "sepsis")


def test_constant_score_comparison_omits_interpolated_auprc(model_and_dataset, tmp_path):
    pd.DataFrame({"stay_id": range(101, 141), "alert": 1}).to_csv(tmp_path / "alert.csv", index=False)
    comparison = run_evaluate(*model_and_dataset, tmp_path, "--against", tmp_path / "alert.csv")[MORTALITY_TASK][
        "comparisons"
    ]["alert"]
    assert comparison["theirs"]["average_precision"]["value"] == 0.5
    assert not any("auprc" in comparison[side] for side in ("ours", "theirs", "difference"))

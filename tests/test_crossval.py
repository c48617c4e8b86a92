import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from efficare.artifacts import tracking
from tests.support.commands import (
    get_error_message,
    read_events_table,
    read_fingerprint,
    read_json,
    read_output,
    read_stays_table,
    run_command,
)
from tests.support.exports import get_time, make_export, write_csvs
from trainer.experiments import crossval

FAST_FLAGS = ["--embeddings", "random", "--epochs", 1]


def make_three_site_export():
    """Return tables with corrections, a text value unique to one site, and a patient with stays at two sites."""
    tables = make_export(120)
    tables["stays"]["site"] = np.repeat(["A", "B", "C"], 40)
    tables["stays"].loc[0, "patient_id"] = 120
    events = tables["events"].assign(event_id=lambda rows: rows.index)
    events.loc[(events.stay_id > 180) & (events.name == "Rhythm"), "value"] = "Paced"
    tables["events"] = pd.concat(
        [events, events.query("name == 'pH'")[::7].assign(value="6.9", available_at=get_time(45))]
    )
    return tables


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiment")
    write_csvs(directory / "raw", make_three_site_export())
    stays = make_three_site_export()["stays"]
    stays.assign(points=stays.age % 7)[::3][["stay_id", "points"]].to_csv(directory / "points.csv", index=False)
    stays.assign(label=stays.age * 1.5, hour=10)[["stay_id", "hour", "label"]].to_csv(
        directory / "labels.csv", index=False
    )
    run_command(
        "build", "--input", directory / "raw", "--dataset", directory / "dataset", "--accept", "overlapping-stays"
    )
    run_command("task", "amount", "--labels", directory / "labels.csv", "--dataset", directory / "dataset")
    command = ["crossval", "--input", directory / "raw", "--dataset", directory / "dataset", "--out", directory / "out"]
    command += [*FAST_FLAGS, "--accept", "overlapping-stays", "--folds", 3, "--by", "site"]
    command += ["--tasks", "in-hospital-mortality", "amount", "--against", directory / "points.csv"]
    run_command(*command)
    return directory, command


def test_fold_dataset_equals_direct_build_with_same_split(build, experiment, tmp_path):
    directory, _ = experiment
    for fold in sorted(directory.glob("out/fold-*/dataset")):
        stays = read_stays_table(fold)
        (held_out,) = set(stays.site[stays.split == "test"])
        assert ("Paced" in set(pd.read_parquet(fold / "vocabulary.parquet").text_value)) == (held_out != "C")
        tables = make_three_site_export()
        tables["stays"] = tables["stays"][tables["stays"].stay_id.isin(stays.index)]
        stays[["patient_id", "split"]].to_csv(tmp_path / "splits.csv", index=False)
        flags = ["--splits", tmp_path / "splits.csv", "--accept", "overlapping-stays"]
        direct = build(write_csvs(tmp_path / "raw", tables), *flags)
        assert read_fingerprint(fold) == read_fingerprint(direct)
        pd.testing.assert_frame_equal(read_events_table(fold), read_events_table(direct))
        for name in ("vocabulary.parquet", "corpus"):
            pd.testing.assert_frame_equal(pd.read_parquet(fold / name), pd.read_parquet(direct / name))
    label_means = {
        read_json(path)["spec"]["kind"]["centre"]
        for path in directory.glob("out/fold-*/dataset/tasks/amount/task.json")
    }
    assert len(label_means) == 3


def test_pooled_predictions_and_metrics_match_folds(experiment, tmp_path):
    out = experiment[0] / "out"
    result = read_json(out / "metrics.json")["in-hospital-mortality"]
    pooled = pd.read_csv(out / "predictions/in-hospital-mortality.csv", index_col="stay")
    fold = pd.read_csv(out / "folds.csv", index_col="stay_id")
    assert (len(pooled), fold.groupby("site").fold.nunique().max()) == (120, 1)
    run_command("evaluate", "--model", out / "fold-2/model", "--dataset", out / "fold-2/dataset", "--out", tmp_path)
    fold_predictions = pd.read_csv(tmp_path / "predictions/in-hospital-mortality.csv", index_col="stay")
    pd.testing.assert_frame_equal(fold_predictions, pooled[fold.fold.reindex(pooled.index) == 2])
    assert result["auroc"] == pytest.approx(roc_auc_score(pooled.y_true, pooled.prediction))
    assert result["folds"]["2"]["model"]["auroc"]["value"] == pytest.approx(
        roc_auc_score(fold_predictions.y_true, fold_predictions.prediction)
    )
    assert set(result["subgroups"]["site"]["groups"]) == {"A", "B", "C"}
    assert {name: comparison["samples"] for name, comparison in result["comparisons"].items()} == {
        "logistic": 120,
        "boosting": 120,
        "points": 40,
    }
    boosting = pd.read_csv(out / "predictions/boosting/in-hospital-mortality.csv", index_col="stay")
    expected_difference = result["auroc"] - roc_auc_score(pooled.y_true, boosting.prediction)
    assert result["comparisons"]["boosting"]["difference"]["auroc"]["value"] == pytest.approx(expected_difference)
    with tracking.connect_to_mlflow(None) as mlflow:
        child_run_filter = f"tags.mlflow.parentRunId = '{read_json(out / 'crossval.json')['run_id']}'"
        assert len(mlflow.search_runs(experiment_names=["efficare"], filter_string=child_run_filter)) == 3


def test_crossval_resumes_without_rebuild_and_rejects_changed_config_or_data(experiment, capsys, monkeypatch):
    directory, command = experiment
    before = read_json(directory / "out/metrics.json")
    shutil.rmtree(directory / "out/fold-3")
    (directory / "out/fold-1/predictions/boosting/amount.safetensors").unlink()
    with monkeypatch.context() as patch:
        patch.delattr(crossval, "build_dataset")
        capsys.readouterr()
        run_command(*command)
    assert read_output(capsys).count("Epoch 1") == 1
    assert read_json(directory / "out/metrics.json") == before
    assert "with another epochs; pass another --out" in get_error_message(*command, "--epochs", 2)
    assert "needs 4 sites" in get_error_message(*command, "--folds", 4)
    record_path = (directory / "out/crossval.json").rename(directory / "record.json")
    assert "crossval.json is missing" in get_error_message(*command, "--epochs", 2)
    record_path.rename(directory / "out/crossval.json")
    tables = make_three_site_export()
    write_csvs(directory / "raw", tables | {"events": tables["events"][1:]})
    assert "with another dataset" in get_error_message(*command)


@pytest.mark.slow
def test_crossval_detects_added_input_file(spark, tmp_path):
    tables = make_export(40)
    events = tables.pop("events")
    write_csvs(tmp_path / "raw", tables | {"events/first": events[9:]})
    command = ["crossval", "--input", tmp_path / "raw", "--out", tmp_path / "out"]
    command += ["--folds", 2, "--baselines", *FAST_FLAGS]
    run_command(*command)
    write_csvs(tmp_path / "raw", {"events/second": events[:9]})
    assert "with another dataset" in get_error_message(*command)


def test_crossval_on_built_dataset_scores_all_builtin_tasks(small, tmp_path):
    run_command("crossval", "--dataset", small, "--out", tmp_path, "--folds", 2, "--baselines", *FAST_FLAGS)
    run_command("labels", "--dataset", small, "--out", tmp_path / "labels")
    for listfile in (tmp_path / "labels").iterdir():
        assert read_json(tmp_path / "metrics.json")[listfile.stem]["rows"] == len(pd.read_csv(listfile))
    assert "--mapping is for raw tables" in get_error_message("crossval", "--dataset", small, "--mapping", "any.toml")
    assert "accepts only scores" in get_error_message(
        "crossval", "--dataset", small, "--out", tmp_path, "--against", tmp_path / "fold-1/model"
    )

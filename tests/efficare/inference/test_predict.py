import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from efficare.data.benchmark import get_phenotype_names
from efficare.tasks.builtin import TASKS
from tests.support.commands import get_error_message, read_stays_table, run_command, run_evaluate, run_predict
from tests.support.mimic import MimicBuilder


def test_predict_writes_one_row_per_stay_and_whole_hour(model, small, tmp_path):
    rows = run_predict(model, small, tmp_path / "rows.parquet")
    stays = read_stays_table(small)
    assert list(rows.index) == [(stay, t) for stay, hours in stays.hours.items() for t in range(1, int(hours) + 1)]
    assert list(rows.columns) == ["mortality", "decompensation", "remaining_hours", *get_phenotype_names()]
    assert rows.drop(columns="remaining_hours").stack().between(0, 1).all()
    assert (rows.remaining_hours >= 0).all()


def test_evaluate_agrees_with_labels_and_predict(model, small, tmp_path):
    metrics = run_evaluate(model, small, tmp_path, "--split", "train")
    run_command("labels", "--dataset", small, "--out", tmp_path / "labels")
    for task in TASKS:
        labels = pd.read_csv(tmp_path / f"labels/{task.name}.csv").query("split == 'train'").drop(columns="split")
        predictions = pd.read_csv(tmp_path / f"predictions/{task.name}.csv")
        assert predictions.filter(regex="^(?!pred)").values.tolist() == labels.values.tolist()

    predictions = pd.read_csv(tmp_path / "predictions/decompensation.csv")
    assert metrics["decompensation"]["auroc"] == pytest.approx(
        roc_auc_score(predictions.y_true, predictions.prediction)
    )
    stay_ids = read_stays_table(small).reset_index().set_index("name").stay_id[predictions.stay]
    hourly = run_predict(model, small, tmp_path / "rows.parquet").decompensation
    np.testing.assert_allclose(
        hourly[list(zip(stay_ids, predictions.period_length, strict=True))], predictions.prediction, 1e-4
    )
    assert any("synthetic" in caveat for caveat in metrics["caveats"])
    assert any("not the MIMIC-III benchmark's split" in caveat for caveat in metrics["caveats"])


def test_metrics_are_undefined_for_single_class_split(model, build, tmp_path, capsys):
    survivors = build(MimicBuilder().add_stay(1).add_stay(2).add_event(2, 3, 999, "5").write(tmp_path / "raw"))
    metrics = run_evaluate(model, survivors, tmp_path / "scores", "--split", "all")
    assert metrics["in-hospital-mortality"]["auroc"] is metrics["phenotyping"]["ave_auc_macro"] is None
    assert metrics["unknown_event_share"] == pytest.approx(1 / 3)
    assert "undefined" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["weights.safetensors", "vocabulary.parquet", "model.json"])
def test_truncated_model_file_is_rejected(model, small, tmp_path, name):
    model_copy = shutil.copytree(model, tmp_path / "model")
    (model_copy / name).write_bytes((model_copy / name).read_bytes()[:-40])
    assert "damaged" in get_error_message(
        "predict", "--model", model_copy, "--dataset", small, "--out", tmp_path / "rows.parquet"
    )
    assert not (tmp_path / "rows.parquet").exists()


def test_newer_model_format_error_names_version(model, small, tmp_path):
    metadata_path = shutil.copytree(model, tmp_path / "model") / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace('"format_version": 3', '"format_version": 9'))
    assert "format version 9" in get_error_message("evaluate", "--model", metadata_path.parent, "--dataset", small)

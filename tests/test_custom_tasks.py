"""Custom tasks of each type, from label file to online scorer. Every label is a function of the stay's lactate."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from efficare import load_model
from efficare.tasks import builtin
from tests.support.commands import (
    get_error_message,
    read_history,
    read_json,
    run_command,
    run_evaluate,
    run_predict,
    run_subprocess,
)
from tests.support.exports import START, get_time, write_csvs
from tests.support.online import assert_matches_batch
from tests.support.processes import REPOSITORY
from tests.support.servers import as_json, serve_champion

STAY_COUNT = 400
HOURS = 30
CUTOFF_HOUR = 12
TASKS = ["shock", "high", "stage", "level", "findings"]
# The labels are derived from this item, so leakage detection correctly flags it.
ALLOW_LACTATE_FLAGS = ["--allow", "Lactate"]
COLUMNS = ["findings/high", "findings/low", "high", "level", "shock", "stage/high", "stage/low", "stage/usual"]


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    stays = pd.DataFrame(
        {"stay_id": range(STAY_COUNT), "patient_id": range(STAY_COUNT), "level": rng.normal(5, 1, STAY_COUNT)}
    )
    stays = stays.assign(admitted_at=START, discharged_at=get_time(HOURS), age=60, sex=["F", "M"] * (STAY_COUNT // 2))
    events = stays.merge(pd.DataFrame({"time": [get_time(hour + 0.5) for hour in range(HOURS)]}), how="cross")
    events = events.assign(name="Lactate", value=np.round(events.level + rng.normal(0, 0.2, len(events)), 1))
    return {"stays": stays, "events": events[["stay_id", "time", "name", "value"]]}


@pytest.fixture(scope="module")
def dataset(build, tables, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    dataset = build(write_csvs(directory / "raw", tables))
    stays = tables["stays"]
    hourly = stays.merge(pd.DataFrame({"hour": range(1, HOURS + 1)}), how="cross")
    level_class = pd.cut(stays.level, [0, 4.5, 5.5, 99], labels=["low", "usual", "high"]).astype(str)
    files = {
        "shock": stays[stays.level > 5.5].assign(hour=lambda rows: 15 + rows.stay_id % 10),
        "high": hourly.assign(label=hourly.level > 5),
        "stage": stays.assign(hour=24, label=level_class),
        "level": hourly.assign(label=100 * hourly.level - 700),
        "findings": stays.assign(label=level_class.replace({"usual": "high;low"})),
    }
    write_csvs(directory, files)
    for name in files:
        label_flags = ["--horizon", 12, "--onsets"] if name == "shock" else ["--labels"]
        run_command("task", name, "--dataset", dataset, *label_flags, directory / f"{name}.csv")
    return dataset


@pytest.fixture(scope="module")
def custom_model(train, dataset, preset):
    return train(dataset, "--preset", preset, "--tasks", *TASKS, "--epochs", 12, "--batch-size", 8) / "model"


@pytest.fixture(scope="module")
def batch_predictions(custom_model, dataset, tmp_path_factory):
    return run_predict(custom_model, dataset, tmp_path_factory.mktemp("batch") / "rows.parquet")


def test_each_task_type_is_learned_calibrated_and_evaluated(custom_model, dataset, batch_predictions, tmp_path):
    assert list(batch_predictions.columns) == COLUMNS
    np.testing.assert_allclose(batch_predictions.filter(like="stage/").sum(axis=1), 1, rtol=1e-5)
    metrics = run_evaluate(custom_model, dataset, tmp_path)
    for task, metric in zip(TASKS, ["auroc", "auroc", "ave_auc_macro", "r2", "ave_auc_macro"], strict=True):
        low, high = metrics[task]["intervals"][metric]
        assert 0.7 < low <= metrics[task][metric] <= high, task
        assert set(metrics[task]["subgroups"]["sex"]["groups"]) == {"F", "M"}
        assert len(pd.read_csv(tmp_path / f"predictions/{task}.csv")) == metrics[task]["rows"]
    assert read_json(custom_model / "model.json")["training"]["uncalibrated"] == {}
    assert metrics["high"]["mean_risk"] == pytest.approx(metrics["high"]["observed_rate"], abs=0.07)
    assert 0 < metrics["shock"]["alerts"][-1]["onsets_warned"] <= 1
    stage_predictions = pd.read_csv(tmp_path / "predictions/stage.csv")
    assert (
        stage_predictions.filter(like="pred_").idxmax(axis=1) == "pred_" + stage_predictions.y_true
    ).mean() == metrics["stage"]["acc"]


def test_predictions_do_not_depend_on_future_data(custom_model, dataset, tables, batch_predictions):
    run_command("audit", "--model", custom_model, "--dataset", dataset, "--stays", 50, *ALLOW_LACTATE_FLAGS)
    stays, events = tables.values()
    is_later = events.time > get_time(CUTOFF_HOUR)
    for changed in (
        (stays.assign(discharged_at=get_time(CUTOFF_HOUR)), events[~is_later]),
        (stays[::2], events.assign(value=events.value.mask(is_later, 20))),
    ):
        assert_matches_batch(
            load_model(custom_model).predict(*changed).query(f"hour <= {CUTOFF_HOUR}"), batch_predictions
        )


def test_online_scorer_scores_and_explains_each_column(custom_model, tables, batch_predictions):
    scorer = load_model(custom_model).scorer()
    scorer.admit(tables["stays"][:5])
    scorer.add(tables["events"].query("stay_id < 5"))
    for hour in (1, 2, 24):
        assert_matches_batch(scorer.score(get_time(hour)), batch_predictions)
    for column in COLUMNS:
        metadata = scorer.explain(3, column).attrs
        assert metadata["complete"]
        prediction = metadata["logit"] if column == "level" else expit(metadata["logit"])
        assert prediction == pytest.approx(batch_predictions[column][3, 24], rel=1e-3)


def test_explain_and_report_support_custom_tasks(custom_model, dataset, tmp_path):
    flags = ["--model", custom_model, "--dataset", dataset]
    for task, expected_text in {"stage/low": "log-odds", "level": "the outcome&#39;s unit"}.items():
        run_command("explain", *flags, "--task", task, "--stays", 3, "--out", tmp_path / "explanation")
        assert expected_text in (tmp_path / "explanation/pages/stay-3.html").read_text()
    assert "must name one of: high; low; usual" in get_error_message("explain", *flags, "--task", "stage")
    run_command("report", *flags, "--out", tmp_path / "report.html", "--baselines", "stage")
    report = (tmp_path / "report.html").read_text()
    assert all(
        expected_text in report
        for expected_text in ("Alerts: shock within 12 hours", "Sensitivity (onsets detected)", "Gradient boosting")
    )


def test_both_baselines_learn_each_task_type(dataset, tmp_path):
    flags = ["--rows", "logistic", "boosting", "--seeds", 1, "--out", tmp_path, "--tasks", *TASKS[1:]]
    run_command("ablate", "--dataset", dataset, *flags)
    results = read_json(tmp_path / "results.json")
    for task, metric in zip(TASKS[1:], ["auroc", "ave_auc_macro", "r2", "ave_auc_macro"], strict=True):
        assert [scores[metric]["value"] > 0.8 for scores in results[task].values()] == [True, True], task


@pytest.mark.slow
def test_two_rank_model_has_all_tasks_and_is_served_over_http(dataset, tables, tmp_path):
    flags = ["--dataset", dataset, "--run", tmp_path, "--embeddings", "random", "--epochs", 1, *ALLOW_LACTATE_FLAGS]
    assert "hold identical weights" in run_subprocess("horovodrun", "-np", 2, "efficare", "train", *flags)
    assert load_model(tmp_path / "model").tasks == ["length-of-stay", *sorted(TASKS)]
    run_command("promote")
    rows = tables["events"][:3].assign(admitted_at=START)
    with serve_champion() as (_, post):
        _, response = post(as_json(json.loads(rows.to_json(orient="records", date_format="iso"))))
    expected = load_model(tmp_path / "model").predict(rows[:1], rows)
    np.testing.assert_allclose(pd.DataFrame(response["predictions"])[COLUMNS], expected[COLUMNS], rtol=1e-5)


def test_changed_task_definition_is_detected(train, dataset, tables, tmp_path):
    dataset = shutil.copytree(dataset, tmp_path / "dataset")
    run = train(dataset, "--epochs", 1)
    definition_flags = ["--dataset", dataset, "--event", "Lactate", "--above", 6, "--horizon", 3]
    run_command("task", "later", *definition_flags)
    train(dataset, "--run", run, "--resume")
    assert (len(read_history(run)), "later" in load_model(run / "model").tasks) == (2, False)

    run_command("task", "shock", *definition_flags, "--replace")
    resume_flags = ["--dataset", dataset, "--run", run, "--embeddings", "random", "--resume"]
    assert "cannot resume: definition of shock=" in get_error_message("train", *resume_flags)
    assert "this dataset defines it as Lactate above 6" in " ".join(
        run_evaluate(run / "model", dataset, tmp_path)["caveats"]
    )
    run_command("task", "stage", *definition_flags, "--replace")
    assert "differs from the model's in kind" in get_error_message(
        "evaluate", "--model", run / "model", "--dataset", dataset, "--out", tmp_path
    )


def test_builtin_task_example_in_contributing_runs(train, small, tmp_path, monkeypatch):
    example, _ = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "CONTRIBUTING.md").read_text())
    monkeypatch.setattr(builtin, "TASKS", list(builtin.TASKS))
    exec(example, dict(vars(builtin)))
    assert run_evaluate(train(small) / "model", small, tmp_path, "--split", "all")["leaves-soon"]["auroc"] is not None

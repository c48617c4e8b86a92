import time

import pytest

from efficare import load_model
from efficare.artifacts import tracking, version_tags
from tests.support.commands import get_error_message, read_history, read_json, run_command, run_subprocess
from tests.support.servers import find_free_port


def make_train_command(dataset):
    return ["train", "--dataset", dataset, "--embeddings", "random", "--epochs", 1]


def test_unreachable_database_fails_without_retries(small, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    uri = f"postgresql+psycopg2://user:SECRET@127.0.0.1:{find_free_port()}/mlflow"
    message = get_error_message(*make_train_command(small), "--run", tmp_path, "--tracking-uri", uri)
    assert "MLflow's database cannot be used" in message
    assert "SECRET" not in message


@pytest.mark.slow
def test_registry_works_after_experiment_deletion_and_directory_move(small, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (tmp_path / "before").mkdir()
    run_subprocess("efficare", *make_train_command(small), cwd=tmp_path / "before")
    monkeypatch.chdir((tmp_path / "before").rename(tmp_path / "after"))
    assert load_model("models:/efficare/1").tasks

    with tracking.connect_to_mlflow(None) as mlflow:
        mlflow.delete_experiment(mlflow.get_experiment_by_name("efficare").experiment_id)
    run_command(*make_train_command(small))
    assert load_model("models:/efficare/2").tasks == load_model("models:/efficare/1").tasks
    assert not (tmp_path / "before").exists()


def test_model_version_records_provenance_and_metrics(small, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    run_command("train", "--dataset", small, "--embeddings", "random", "--preset", "paper", "--patience", 1)
    run_command("evaluate", "--dataset", small)
    run_command("audit", "--dataset", small, "--stays", 5)
    with tracking.connect_to_mlflow(None) as mlflow:
        client = mlflow.MlflowClient()
        version = client.get_model_version("efficare", "1")
        run = client.get_run(version.run_id)
        client.update_model_version("efficare", "1", "A custom description")
    epochs = read_history(tmp_path / "runs/latest")
    best = max(epochs, key=lambda record: record["val/score"])
    assert best["epoch"] == run.data.metrics["kept_epoch"] < len(epochs)
    assert run.data.metrics["val/score"] == best["val/score"]
    assert version.tags["val.score"] == f"{best['val/score']:.3f}"
    length_of_stay_metrics = read_json(tmp_path / "runs/latest/evaluation/metrics.json")["length-of-stay"]
    assert run.data.metrics["test/length-of-stay/mad/high"] == length_of_stay_metrics["intervals"]["mad"][1]
    assert version.tags["test.length-of-stay/mad"] in version.description
    assert "synthetic data" in version.description and "**Audit:** passed" in version.description
    assert "synthetic data" in run.info.run_name
    assert not {"None", "[]", ""} & set(run.data.params.values())
    assert run.data.params["batch_size"] == "16"

    run_command("report", "--dataset", small, "--baselines")
    with tracking.connect_to_mlflow(None) as mlflow:
        version = mlflow.MlflowClient().get_model_version("efficare", "1")
    assert version.tags["report"].endswith("report.html")
    assert version.description == "A custom description"


def test_description_is_truncated_to_mlflow_limit():
    tags = {f"test-{dataset}.task-{task}/auroc": "0.800 (0.700, 0.900)" for dataset in range(20) for task in range(20)}
    description = version_tags.format_description(tags | {"audit": "passed"})
    assert 4900 < len(description) <= 5000
    assert "**Audit:** passed" in description
    assert description.endswith(version_tags.TRUNCATION_NOTE)


PREVIOUS_DESCRIPTION = """Predicts sepsis. The default model, trained on MEDS (fingerprint abc). Epoch 2 of 3 was kept.

Its risks were refitted on the dataset def.

**Audit:** passed.

"""


@pytest.mark.parametrize(
    ("metric_tags", "ending"),
    [
        (
            {"val.score": "0.5"},
            "**Test scores:** none yet; run `efficare evaluate`.\n\n"
            "**Validation scores of that epoch:**\n\n- score: 0.5",
        ),
        ({"test-def.auroc": "0.8"}, "**Test scores, with 95% intervals, on the dataset def:**\n\n- auroc: 0.8"),
        (
            {"test.auroc": "0.8", "test.brier": "0" * 5000},
            "**Test scores, with 95% intervals:**\n\n- auroc: 0.8" + version_tags.TRUNCATION_NOTE,
        ),
    ],
)
def test_description_in_previous_wording_is_not_treated_as_user_edit(metric_tags, ending):
    tags = {"tasks": "sepsis", "preset": "default", "data": "MEDS", "data.fingerprint": "abc", "epoch": "2 of 3"}
    tags |= {"calibrated_on": "def", "audit": "passed"} | metric_tags
    for description in (PREVIOUS_DESCRIPTION + ending, version_tags.format_description(tags)):
        assert version_tags.is_generated_description(description, tags)
        assert not version_tags.is_generated_description(f"{description} Approved.", tags)
        assert not version_tags.is_generated_description(description.replace("passed", "reviewed"), tags)

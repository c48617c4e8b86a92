"""A large hospital's model, matched to a small hospital's items and fine-tuned there."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from efficare import load_model
from efficare.artifacts import tracking
from efficare.utils.config import format_toml_value
from tests.support.commands import get_error_message, read_json, run_command, run_evaluate, run_predict
from tests.support.exports import START, get_time, write_csvs
from tests.support.mimic import write_splits

HOURS = 50
# Per item: name at the large hospital, name at the small one, mean, standard deviation, the small one's unit factor.
NUMERIC_ITEMS = [
    ("Heart Rate", "pulse", 85, 15, 1),
    ("Creatinine", 'creat "serum"', 1.5, 0.3, 88.42),
    ("Platelets", "plt", 220, 50, 1),
    ("Sodium", "Na", 139, 4, 1),
    ("FiO2", "FiO2", 0.5, 0.1, 100),
]
MAPPING = """
[stays]
stay_id = "stay_id"
patient_id = "patient_id"
admitted_at = "admitted_at"
discharged_at = "discharged_at"
died_in_hospital = "died_in_hospital"

[events.events]
stay_id = "stay_id"
time = "time"
name = "name"
value = "value"
source = { column = "source" }
"""


def make_hospital_export(ids, is_small):
    random = np.random.default_rng(ids[0])
    levels = random.normal(size=(len(ids), len(NUMERIC_ITEMS)))
    died = random.random(len(ids)) < expit(levels @ [1, 1, -1, 1, 1] - 1.5)
    stays = pd.DataFrame({"stay_id": ids, "patient_id": ids, "died_in_hospital": died})
    parts = []
    for hour in (2, 10, 20):
        for (*names, mean, std, factor), level in zip(NUMERIC_ITEMS, levels.T, strict=True):
            value = (mean + std * (level + random.normal(0, 0.2, len(ids)))) * (factor if is_small else 1)
            parts.append(stays[["stay_id"]].assign(time=get_time(hour), name=names[is_small], value=value.round(2)))
    events = pd.concat(parts).assign(source="chart")
    if is_small:  # a second item named "Na", from another source, must not be matched to Sodium
        diet_events = stays[["stay_id"]].assign(
            time=get_time(5), name="Na", value=random.integers(1, 9, len(ids)), source="diet"
        )
        events = pd.concat([events, diet_events])
    return {"stays": stays.assign(admitted_at=START, discharged_at=get_time(HOURS)), "events": events}


@pytest.fixture(scope="module")
def large_dataset(build, tmp_path_factory):
    return build(write_csvs(tmp_path_factory.mktemp("large"), make_hospital_export(np.arange(1500), False)))


@pytest.fixture(scope="module")
def pretrained_model(train, large_dataset):
    return train(large_dataset, "--tasks", "in-hospital-mortality", "--epochs", 12) / "model"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = write_csvs(tmp_path_factory.mktemp("small"), make_hospital_export(np.arange(5000, 5700), True))
    write_splits(directory / "splits.txt", train=range(5000, 5060), val=range(5060, 5100), test=range(5100, 5700))
    return directory


@pytest.fixture(scope="module")
def proposed_rules(build, export, pretrained_model):
    (export / "mapping.toml").write_text(MAPPING)
    unmatched_dataset = build(export, "--mapping", export / "mapping.toml")
    run_command("match", "--model", pretrained_model, "--dataset", unmatched_dataset, "--out", export / "items.toml")
    return (export / "items.toml").read_text()


@pytest.fixture(scope="module")
def local_dataset(build, export, proposed_rules):
    (export / "matched.toml").write_text(MAPPING + proposed_rules)
    splits = (export / "splits.txt").rename(export / "splits.csv")
    dataset = build(export, "--mapping", export / "matched.toml", "--splits", splits)
    run_command("task", "day-one", "--outcome", "death", "--hour", 24, "--dataset", dataset)
    return dataset


def test_match_maps_each_item_and_converts_units(proposed_rules, local_dataset):
    rules = tomllib.loads(proposed_rules)["items"]
    assert {name: (rule["name"], rule.get("factor", 1)) for name, rule in rules.items()} == {
        local_name: (pretrained_name, pytest.approx(1 / factor, rel=1e-3))
        for pretrained_name, local_name, *_, factor in NUMERIC_ITEMS
    }
    items = pd.read_parquet(local_dataset / "items.parquet")
    assert sorted(items.name) == sorted(["Na", *(item[0] for item in NUMERIC_ITEMS)])


def test_match_proposes_no_rules_for_training_dataset(pretrained_model, large_dataset, capsys):
    capsys.readouterr()
    run_command("match", "--model", pretrained_model, "--dataset", large_dataset)
    assert tomllib.loads(capsys.readouterr().out) == {"items": {}}


@pytest.mark.parametrize("name", ['a "b"\\', "two\nlines", "\x7f", "µ😀"])
def test_toml_string_with_special_characters_round_trips(name):
    assert tomllib.loads(f"{format_toml_value(name)} = 1") == {name: 1}


def test_finetuning_with_new_item_and_source_starts_from_pretrained_predictions(
    train, pretrained_model, local_dataset, tmp_path
):
    run = train(local_dataset, "--from", pretrained_model, "--tasks", "in-hospital-mortality", "--learning-rate", 1e-12)
    before, after = (
        run_predict(model, local_dataset, tmp_path / "rows.parquet").mortality
        for model in (pretrained_model, run / "model")
    )
    assert np.corrcoef(np.log(before / (1 - before)), np.log(after / (1 - after)))[0, 1] > 0.99999
    assert load_model(run / "model").bundle.vocabulary.sources == ["chart", "diet"]


def test_finetuning_on_new_task_outperforms_training_from_scratch(train, pretrained_model, local_dataset, tmp_path):
    flags = ["--tasks", "day-one", "--epochs", 20]
    finetuned_model = train(local_dataset, "--from", pretrained_model, *flags, register=True) / "model"
    finetuned_metrics, scratch_metrics = (
        run_evaluate(model, local_dataset, tmp_path / "scores")["day-one"]
        for model in (finetuned_model, train(local_dataset, *flags) / "model")
    )
    assert finetuned_metrics["auroc"] > max(0.85, scratch_metrics["auroc"] + 0.02)

    metadata = read_json(finetuned_model / "model.json")
    assert metadata["training"]["parent"]["fingerprint"] == read_json(pretrained_model / "model.json")["fingerprint"]
    assert str(pretrained_model) not in (finetuned_model / "model.json").read_text()
    with tracking.connect_to_mlflow(None) as mlflow:
        (version,) = mlflow.MlflowClient().search_model_versions(f"run_id = '{metadata['training']['run_id']}'")
    assert version.tags["parent.run_id"] == read_json(pretrained_model / "model.json")["training"]["run_id"]
    assert len(pd.read_parquet(finetuned_model.parent / "training-patients.parquet")) > 1000


def test_finetuning_resumes_only_with_same_pretrained_model(train, pretrained_model, local_dataset):
    run = train(local_dataset, "--from", pretrained_model, "--epochs", 1)
    assert "cannot resume: --from model=None" in get_error_message(
        "train", "--dataset", local_dataset, "--run", run, "--embeddings", "random", "--resume"
    )
    train(local_dataset, "--from", pretrained_model, "--run", run, "--resume")
    weights = "model/weights.safetensors"
    assert (run / weights).read_bytes() == (train(local_dataset, "--from", pretrained_model) / weights).read_bytes()


def test_finetuning_rejects_model_trained_on_held_out_patients(build, train, pretrained_model, tmp_path):
    overlapping_dataset = build(write_csvs(tmp_path / "raw", make_hospital_export(np.arange(200), False)), "--seed", 5)
    assert "holds out" in get_error_message(
        "train", "--dataset", overlapping_dataset, "--from", pretrained_model, "--run", tmp_path / "run"
    )
    finetuned_model = train(overlapping_dataset, "--from", pretrained_model, "--unrelated-ids") / "model"
    # The training cohort omits the pretraining patients, so later commands also need --unrelated-ids.
    for flags, expected_overlap in (([], None), (["--unrelated-ids"], 0)):
        command = ["audit", "--model", finetuned_model, "--dataset", overlapping_dataset]
        run_command(*command, "--out", tmp_path / "audit.json", *flags)
        assert read_json(tmp_path / "audit.json")["held_out_patients_trained_on"] == expected_overlap


def test_audit_of_relocated_finetuned_model_checks_pretraining_patients(
    build, train, pretrained_model, large_dataset, local_dataset, tmp_path
):
    finetuned_model = shutil.copytree(
        train(local_dataset, "--from", pretrained_model, "--epochs", 1) / "model", tmp_path / "relocated" / "model"
    )
    overlapping_dataset = build(write_csvs(tmp_path / "raw", make_hospital_export(np.arange(200), False)), "--seed", 5)

    def count_overlap(dataset, *flags):
        run_command("audit", "--model", finetuned_model, "--dataset", dataset, "--out", tmp_path / "audit.json", *flags)
        return read_json(tmp_path / "audit.json")["held_out_patients_trained_on"]

    assert count_overlap(overlapping_dataset, "--trained-on", local_dataset) is None
    assert count_overlap(overlapping_dataset, "--trained-on", large_dataset) > 10
    assert count_overlap(local_dataset, "--trained-on", large_dataset) == 0


def test_finetuning_accepts_format_1_and_rejects_incompatible_models(train, local_dataset, tmp_path):
    fixture_directory = Path(__file__).parent / "data/format-1"
    run = train(fixture_directory / "dataset", "--from", fixture_directory / "default/model")
    assert read_json(run / "model/model.json")["architecture"]["members"] == 1
    flags = ["train", "--dataset", local_dataset, "--run", tmp_path, "--from"]
    assert "has no item in common" in get_error_message(*flags, fixture_directory / "default/model")
    assert "the paper's model" in get_error_message(*flags, fixture_directory / "paper/model")
    assert "--preset is determined by the --from model" in get_error_message(
        *flags, fixture_directory / "default/model", "--preset", "paper"
    )

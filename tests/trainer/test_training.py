from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from efficare.artifacts import tracking
from efficare.data.dataset import Dataset
from efficare.models.registry import get_model_entry
from tests.support.commands import get_error_message, read_directory, read_history, read_json, run_command, run_predict
from tests.support.mimic import MimicBuilder, write_splits
from trainer import embeddings
from trainer.config import EmbedConfig, FastTextConfig


def read_weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def test_seed_reproduces_run(train, small, preset, model):
    assert read_weights(train(small, "--preset", preset)) == read_weights(model.parent)
    assert read_weights(train(small, "--preset", preset, "--seed", 1)) != read_weights(model.parent)


def test_resumed_run_matches_uninterrupted_run(train, small, preset, model):
    run = train(small, "--preset", preset, "--epochs", 1)
    first_id = read_json(run / "model/model.json")["training"]["run_id"]
    train(small, "--preset", preset, "--run", run, "--resume")
    assert read_weights(run) == read_weights(model.parent)
    assert [record["epoch"] for record in read_history(run)] == [1, 2]
    assert read_json(run / "model/model.json")["training"]["run_id"] == first_id


def test_frozen_epochs_keep_cacheable_weights_and_resume_exactly(train, small, monkeypatch):
    monkeypatch.setattr("efficare.models.recipe.TARGET_STEPS_PER_EPOCH", 1)
    flags = ["--batch-size", 64]
    run = train(small, *flags, "--epochs", 4)
    weights = [load_file(run / "model/weights.safetensors")]
    for epoch_count in (5, 6, 8):
        train(small, *flags, "--run", run, "--resume", "--epochs", epoch_count)
        weights.append(load_file(run / "model/weights.safetensors"))
        # This split is validated at every hour, so cached features must give the score of the saved model.
        score = read_json(run / "model/model.json")["training"]["validation"]["score"]
        assert score == pytest.approx(read_history(run)[-1]["val/score"], abs=1e-4)
    assert read_weights(run) == read_weights(train(small, *flags, "--epochs", 8))
    changed = [{name for name in old if not np.array_equal(old[name], new[name])} for old, new in pairwise(weights)]
    assert changed[0] == changed[1] == {"slot_weight", "hidden.weight", "hidden.bias", "heads.weight", "heads.bias"}
    assert changed[2] - changed[1] == {"events.weight", "events.bias", "pooled.weight"}


def test_sampled_validation_estimates_the_score_of_all_hours(train, small, monkeypatch):
    monkeypatch.setattr("trainer.validator.MIN_SAMPLED_HOURS", 300)
    run = train(small, "--tasks", "decompensation", "length-of-stay")
    exact = read_json(run / "model/model.json")["training"]["validation"]
    sampled = {name: read_history(run)[-1][f"val/{name}"] for name in exact}
    assert sampled != exact
    assert sampled == pytest.approx(exact, abs=0.02)


def test_without_validation_stays_the_last_epoch_is_selected(train, build, small, small_raw, tmp_path):
    patients = set(Dataset(small).all_stays["patient_id"].to_pylist())
    run = train(build(small_raw, "--splits", write_splits(tmp_path / "splits.csv", train=patients)))
    assert [record["val/score"] for record in read_history(run)] == [None, None]
    assert read_json(run / "model/model.json")["training"]["best_epoch"] == 2


def test_early_stopping_keeps_the_best_epoch(train, small, preset):
    flags = ["--preset", preset, "--batch-size", 1]  # Many steps per epoch, to pass min_steps early.
    run = train(small, *flags, "--epochs", 40, "--patience", 1)
    scores = [record["val/score"] for record in read_history(run)]
    premature_count = get_model_entry(preset).recipe.min_steps // len(Dataset(small).get_stay_arrays("train"))
    assert len(scores) == premature_count + np.argmax(scores[premature_count:]) + 2 < 40
    assert read_weights(run) == read_weights(train(small, *flags, "--epochs", len(scores) - 1))


def test_best_epoch_is_not_selected_before_min_steps(train, small):
    batch_size = -(-len(Dataset(small).get_stay_arrays("train")) // 10)
    run = train(small, "--batch-size", batch_size, "--learning-rate", 1e-12, "--epochs", 30, "--patience", 1)
    assert read_json(run / "model/model.json")["training"]["best_epoch"] >= 10


def test_config_metrics_and_model_are_logged_to_mlflow(model, small, tmp_path):
    run_id = read_json(model / "model.json")["training"]["run_id"]
    with tracking.connect_to_mlflow(None) as mlflow:
        client = mlflow.MlflowClient()
        run = client.get_run(run_id)
        losses = client.get_metric_history(run_id, "loss")
        (version,) = client.search_model_versions(f"run_id = '{run_id}'")
    assert run.info.status == "FINISHED"
    assert run.data.params["data.fingerprint"] == Dataset(small).fingerprint
    assert run.data.params["embeddings"] == "random"
    assert [loss.value for loss in losses] == [record["loss"] for record in read_history(model.parent)]
    registered = run_predict(f"models:/efficare/{version.version}", small, tmp_path / "registered.parquet")
    pd.testing.assert_frame_equal(registered, run_predict(model, small, tmp_path / "local.parquet"))


def test_non_finite_loss_stops_training(small, tmp_path):
    flags = ["--dataset", small, "--run", tmp_path, "--embeddings", "random", "--learning-rate", "1e30"]
    assert "not finite" in get_error_message("train", *flags)


def test_corpus_sample_contains_every_token(small):
    dataset = Dataset(small)
    corpus, sample = (
        np.concatenate([part.flatten() for part in embeddings.sample_sentences(dataset, budget)])
        for budget in (0, 30_000)
    )
    assert set(sample) == set(corpus)
    assert len(sample) == pytest.approx(30_000, rel=0.3)


def test_fasttext_vectors_cluster_by_source_and_are_cached(small, preset, monkeypatch):
    dataset = Dataset(small)
    config = EmbedConfig(preset=preset, fasttext=FastTextConfig(token_budget=30_000, subword_buckets=1000))
    assert not embeddings.get_cache_path(dataset, config).exists()
    vectors = embeddings.load_fasttext_vectors(dataset, config)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = np.argsort(unit @ unit.T, axis=1)[:, -2]
    source = dataset.read_vocabulary().source
    assert np.mean(source[nearest][source == 1] == 1) > 3 * np.mean(source == 1)
    monkeypatch.delattr(embeddings, "train_fasttext")
    np.testing.assert_array_equal(embeddings.load_fasttext_vectors(dataset, config), vectors)


def test_rare_items_and_texts_never_appear_in_outputs(build, tmp_path, capfd, monkeypatch):
    mimic = MimicBuilder().add_item(1, "Rhythm").add_item(2, "PLANTED item")
    for number in range(1, 13):
        mimic.add_stay(number, died=55 if number % 2 else None)
        for hour in range(1, 13):
            mimic.add_event(number, hour, 1, "PLANTED value" if number < 5 else "Sinus")
            mimic.add_event(number, hour, 2 if number < 5 else 211, "70")
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 11), val=[11, 12])
    dataset = build(mimic.write(tmp_path / "raw"), "--splits", splits)
    assert "PLANTED value" in pd.read_parquet(dataset / "texts").text_value.values

    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    run_command("train", "--dataset", dataset, "--epochs", 1, "--tracking-uri", f"sqlite:///{tmp_path}/out/store.db")
    vocabulary = pd.read_parquet("runs/latest/model/vocabulary.parquet")
    assert sorted(vocabulary.word) == ["heart-rate", "rhythm", "rhythm_sinus"]
    assert "planted" not in (vocabulary.to_csv() + "".join(capfd.readouterr())).lower()
    assert not [path for path, content in read_directory(tmp_path / "out").items() if b"planted" in content.lower()]

"""Runs the model example in CONTRIBUTING.md through training, prediction, the audit and online scoring."""

import re
from pathlib import Path

import pytest

from efficare import InputError, load_model
from efficare.models import registry
from tests.support.commands import get_error_message, read_json, run_command, run_predict
from tests.support.online import HOUR, START, assert_matches_batch, make_concurrent_stays

CONTRIBUTING_PATH = Path(__file__).parents[1] / "CONTRIBUTING.md"


@pytest.fixture(scope="module")
def example_model(train, small):
    example = re.findall(r"(?s)```python\n(.*?)```", CONTRIBUTING_PATH.read_text())[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "MODELS", dict(registry.MODELS))
        exec(example, {"__name__": __name__})
        yield train(small, "--preset", "mlp") / "model"


def test_example_model_passes_audit(example_model, small, tmp_path):
    run_command("audit", "--model", example_model, "--dataset", small, "--out", tmp_path / "audit.json")
    assert read_json(tmp_path / "audit.json")["passed"]


def test_example_model_online_scores_match_batch(example_model, small, tmp_path):
    expected = run_predict(example_model, small, tmp_path / "rows.parquet")
    stays, events = make_concurrent_stays(small)
    scorer = load_model(example_model).scorer()
    scorer.admit(stays)
    compared_row_count = 0
    for hour in range(50):
        now = START + hour * HOUR
        scorer.add(events[(events.available_at <= now) & (events.available_at > now - HOUR)])
        rows = scorer.score(now).query("hour > 0")
        if len(rows):
            assert_matches_batch(rows, expected)
            compared_row_count += len(rows)
    assert compared_row_count >= 10 * len(stays)


def test_example_model_supports_report(example_model, small, tmp_path):
    model = load_model(example_model)
    assert model.bundle.network.config.to_dict()["preset"] == "mlp"
    assert model.relevance(small).empty
    run_command("report", "--model", example_model, "--dataset", small, "--out", tmp_path / "report.html")


@pytest.mark.parametrize("command", ["train", "embed"])
def test_unknown_preset_error_lists_registered_names(example_model, small, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = get_error_message(command, "--dataset", small, "--preset", "unknown")
    assert message.endswith("Preset 'unknown' is not registered; the registered presets are: default, paper, mlp")


def test_register_model_rejects_duplicate_name_and_config_type():
    entry = registry.get_model_entry("paper")
    with pytest.raises(InputError, match="'default' is already registered"):
        registry.register_model("default", entry.get_config_type(), recipe=entry.recipe)
    with pytest.raises(InputError, match="already registered as 'paper'"):
        registry.register_model("other", entry.get_config_type(), recipe=entry.recipe)
    assert entry.get_config_type().preset == "paper"

import shutil

from efficare.models import paper
from tests.support.commands import get_error_message, read_json, read_output, run_command
from tests.support.reference_paper import LeakyModel


def test_audit_passes_for_each_preset(model, small, tmp_path):
    run_command("audit", "--model", model, "--dataset", small, "--out", tmp_path / "audit.json")
    result = read_json(tmp_path / "audit.json")
    assert result["passed"]
    assert result["held_out_patients_trained_on"] == 0


def test_audit_detects_lookahead_in_leaky_paper_model(train, small, monkeypatch):
    model = train(small, "--preset", "paper", "--epochs", 1, register=True) / "model"
    monkeypatch.setattr(paper, "PaperModel", LeakyModel)
    assert "looks ahead" in get_error_message("audit", "--model", model, "--dataset", small)


def test_audit_reports_training_patients_in_held_out_split(model, small, resplit, tmp_path, capsys):
    command = ["audit", "--model", shutil.copytree(model, tmp_path / "moved"), "--dataset", resplit, "--stays", 5]
    run_command(*command)
    assert "is unknown; pass --trained-on" in read_output(capsys)
    run_command(*command, "--trained-on", small)
    assert "held-out patients share an id" in read_output(capsys)

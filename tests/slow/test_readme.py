import re
import shutil

import pytest

from tests.support.commands import read_history, read_json, run_subprocess
from tests.support.processes import REPOSITORY


@pytest.mark.timeout(900)
def test_readme_commands_run(open_data, tmp_path, monkeypatch):
    """The data is copied beforehand, so `download` only verifies it."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    shutil.copytree(open_data / "data/physionet-2012", tmp_path / "data/physionet-2012")
    readme = (REPOSITORY / "README.md").read_text()
    for command in re.findall(r"(?m)^efficare .*", readme):
        run_subprocess("bash", "-c", command, cwd=tmp_path, timeout=400)
    assert read_json(tmp_path / "runs/latest/evaluation/metrics.json")["in-hospital-mortality"]["auroc"] > 0.85
    assert read_json(tmp_path / "runs/shock/evaluation/metrics.json")["shock"]["auroc"] > 0.8
    assert (tmp_path / "runs/latest/report.html").exists()
    (program,) = re.findall(r"(?s)```python\n(.*?)```", readme)
    assert "mortality" in run_subprocess("python", "-c", program, cwd=tmp_path)


def test_demo_writes_report_and_stay_pages(tmp_path):
    output = run_subprocess("efficare", "demo", "--patients", 200, "--epochs", 2, cwd=tmp_path)
    assert output.splitlines()[-1].endswith("runs/demo/report.html")
    assert len(list(tmp_path.glob("runs/demo/explanation/pages/*.html"))) == 5


def test_pipeline_stages_run_with_default_paths(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    # The test split needs at least five patients, or its metrics are suppressed.
    run_subprocess("efficare", "synth", "--patients", 70, cwd=tmp_path)
    run_subprocess("spark-submit", REPOSITORY / "spark_jobs/build_buckets.py", cwd=tmp_path)
    output = run_subprocess(
        "horovodrun", "-np", 4, "python", REPOSITORY / "trainer/train.py", "--epochs", 2, cwd=tmp_path
    )
    assert "FastText is reading" in output
    assert "on 4 × cpu" in output
    assert len(read_history(tmp_path / "runs/latest")) == 2
    run_subprocess("efficare", "evaluate", "--model", "models:/efficare/1", cwd=tmp_path)
    assert read_json(tmp_path / "runs/latest/evaluation/metrics.json")["length-of-stay"]["mad"] > 0

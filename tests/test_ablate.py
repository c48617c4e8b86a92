import pandas as pd

from efficare.artifacts import tracking
from tests.support.commands import get_error_message, read_json, run_command, run_evaluate
from tests.support.exports import make_export, write_csvs
from tests.support.mimic import write_splits


def test_ablation_logs_nested_runs_and_resumes(build, tmp_path, capsys):
    tables = make_export(60)
    tables["events"].loc[tables["events"].name == "pH", "name"] = "Code Status"
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 41), val=range(41, 51), test=range(51, 61))
    dataset = build(write_csvs(tmp_path / "raw", tables), "--splits", splits)
    out = tmp_path / "ablation"
    command = ["ablate", "--dataset", dataset, "--out", out, "--epochs", 1, "--seeds", 1]
    run_command(*command)
    results = read_json(out / "results.json")
    assert len(results["phenotyping"]) == 13
    assert "code" not in " ".join(pd.read_parquet(out / "no-code-status-0/model/vocabulary.parquet").word)
    paper_metrics = run_evaluate(
        out / "fasttext-0/model", dataset, tmp_path / "scores", "--against", out / "default-0/model"
    )
    row = results["length-of-stay"]["Paper's model"]["mad"]
    (comparison,) = paper_metrics["length-of-stay"]["comparisons"].values()
    assert (row["interval"], row["difference"]) == (
        paper_metrics["length-of-stay"]["intervals"]["mad"],
        comparison["difference"]["mad"],
    )
    with tracking.connect_to_mlflow(None) as mlflow:
        parent_run_id = read_json(out / "ablation.json")["run_id"]
        child_run_filter = f"tags.mlflow.parentRunId = '{parent_run_id}'"
        assert len(mlflow.search_runs(experiment_names=["efficare"], filter_string=child_run_filter)) == 14

    (out / "random-0/decompensation.safetensors").unlink()
    capsys.readouterr()
    run_command(*command)
    assert "Epoch" not in capsys.readouterr().out
    assert read_json(out / "results.json") == results
    assert "pass another --out" in get_error_message(*command, "--epochs", 2)

import re

from efficare.artifacts import tracking
from tests.support.commands import read_json, run_command
from tests.support.exports import make_export, write_csvs

MARKUP = "<script>alert(1)</script>$\\frac$"


def test_pages_escape_markup_and_report_omits_patient_data(build, train, tmp_path):
    tables = make_export(60)
    for rows in tables.values():
        rows["stay_id"] = "../<b>SECRET" + rows.stay_id.astype(str)
    events = tables["events"].assign(source=lambda rows: rows.source + MARKUP)
    events["name"] += MARKUP
    events.loc[events.stay_id == events.stay_id[0], "value"] = "SECRET value"
    dataset = build(write_csvs(tmp_path / "raw", tables | {"events": events}))
    # In this export, both values correlate with the length of stay.
    model = train(dataset, "--allow", "Heart Rate" + MARKUP, "pH" + MARKUP, register=True) / "model"
    flags = ["--model", model, "--dataset", dataset]
    run_command("report", *flags, "--split", "all", "--out", tmp_path / "report.html")
    run_command("explain", *flags, "--stays", events.stay_id[0], "--out", tmp_path / "explanations")

    (page,) = (path.read_text() for path in (tmp_path / "explanations/pages").iterdir())
    report = (tmp_path / "report.html").read_text()
    index = (tmp_path / "explanations/index.html").read_text()
    assert "&lt;b&gt;SECRET" in index and "<b>" not in index
    for html in (report, page):
        assert "&lt;script&gt;" in html and "<script" not in html and "<b>" not in html
        links = re.findall(r'(?:src|href)="([^"]*)', html)
        assert all(link.startswith(("data:", "#", "../index.html")) for link in links)
        assert "not a medical device" in html
    assert "SECRET value" in page and "SECRET" not in report
    assert "Gradient boosting" in report and "Audit: passed" in report
    assert set(re.findall(r'href="#([^"]*)', report)) <= set(re.findall(r'id="([^"]*)', report))
    with tracking.connect_to_mlflow(None) as mlflow:
        logged = mlflow.MlflowClient().list_artifacts(read_json(model / "model.json")["training"]["run_id"])
    assert "report.html" in [artifact.path for artifact in logged]

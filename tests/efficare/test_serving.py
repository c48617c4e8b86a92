import json
import sys

import numpy as np
import pandas as pd
import pytest

from efficare import load_model
from efficare.artifacts import tracking
from tests.support.commands import build_import_blocker, get_error_message, run_command, run_subprocess
from tests.support.dataset_export import export_dataset
from tests.support.servers import PARQUET_CONTENT_TYPE, as_json, serve_champion


@pytest.mark.slow
def test_champion_model_serves_predictions_for_raw_events_over_http(train, small, tmp_path):
    model = train(small, "--epochs", 1, register=True) / "model"
    tables = export_dataset(small)
    run_command("promote")
    assert "99999" in get_error_message("promote", "--version", 99999)
    with tracking.connect_to_mlflow(None) as mlflow:
        logged_model = mlflow.models.Model.load("models:/efficare@champion")
        example = logged_model.load_input_example("models:/efficare@champion")
    stays = tables["stays"][["stay_id", "admitted_at", "age", "sex"]][:2]
    events = tables["events"].merge(stays).groupby("stay_id").head(300)
    records = json.loads(events.to_json(orient="records", date_format="iso"))
    records[0]["value"] = json.loads(records[0]["value"]) if str(records[0]["value"]).isdigit() else records[0]["value"]
    with serve_champion() as (server, post):
        status, response = post(as_json(records))
        assert status == 200, response
        expected = load_model(model).predict(stays, events)
        np.testing.assert_allclose(pd.DataFrame(response["predictions"])[expected.columns], expected, rtol=1e-5)
        assert post(events.to_parquet(), PARQUET_CONTENT_TYPE) == (200, response)
        assert post(events.rename(columns=str.upper).assign(NOTE="-").to_parquet(), PARQUET_CONTENT_TYPE) == (
            200,
            response,
        )
        assert post(as_json(example.to_dict("records")))[0] == 200
        without_name = {key: value for key, value in records[0].items() if key not in ("name", "item")}
        for field, rows in {
            "time": [records[0] | {"time": "SECRET"}],
            "age": [records[0] | {"age": "old"}],
            "admitted_at": [records[0], records[1] | {"admitted_at": "2000-01-01T10:00"}],
            "stay_id": [{key: value for key, value in records[0].items() if key != "stay_id"}],
            "sex": [records[0] | {"sex": ["SECRET"]}],
            "name": [without_name | {"value": "SECRET"}],
        }.items():
            status, response = post(as_json(rows))
            assert (status, field in response) == (400, True), response
        assert "SECRET" not in server.read_log()

        check_request_options(post, records[0])


def check_request_options(post, record):
    stay = {"stay_id": "007", "admitted_at": "2030-03-31 01:00", "discharged_at": "2030-03-31 06:00"}
    event = record | stay | {"time": "2030-03-31 01:30", "available_at": None, "value": 80}
    csv_body = pd.DataFrame([event]).to_csv(index=False).encode()
    status, response = post(csv_body, "text/csv")
    assert [(row["stay_id"], row["hour"]) for row in response["predictions"]] == [("007", hour) for hour in range(1, 6)]
    assert post(as_json([event])) == (200, response)

    params = {"missing_codes": [-999], "timezone": "Europe/Berlin"}
    events_with_sentinel = [event, event | {"time": "2030-03-31 01:40", "value": -999}]
    expected = (200, {"predictions": response["predictions"][:4]})  # DST starts at 02:00
    assert post(json.dumps({"dataframe_records": events_with_sentinel, "params": params}).encode()) == expected
    assert (
        post(
            pd.DataFrame(events_with_sentinel).assign(missing_codes=-999, timezone="Europe/Berlin").to_parquet(),
            PARQUET_CONTENT_TYPE,
        )
        == expected
    )

    status, response = post(as_json([event, event | {"time": None}]))
    assert (status, "row 2: time is empty" in response) == (400, True)
    assert post(as_json([event, stay | {"stay_id": "without events"}]))[0] == 200
    status, response = post(as_json([event | {"discharged_at": "2032-03-31 06:00"}]))
    assert (status, "over the limit of 5,000" in response) == (400, True)


@pytest.mark.slow
def test_serving_imports_without_optional_dependencies():
    blocked_modules = ["captum", "isal", "pyspark", "petastorm", "horovod", "fasttext", "lightgbm", "upath"]
    assert "imported" in run_subprocess(
        sys.executable,
        "-c",
        build_import_blocker(blocked_modules) + "import efficare.serving; print('imported')",
    )

"""Pre-admission events take effect at hour 0, both in a built dataset and in the online scorer."""

import pandas as pd

from efficare import load_model
from tests.support.commands import read_events_table, run_command, run_predict
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import HEART_RATE, MimicBuilder
from tests.support.online import assert_matches_batch


def test_preadmission_events_and_corrections_match_between_batch_and_online(build, train, tmp_path):
    tables = make_export(30)
    template = tables["events"][:1]
    preadmission_events = [(-30, None, "", 10), (-20, None, "", 200), (-2, 3, "", 40)]
    # Each is corrected before admission, so the correct version is selected only if versions are sorted by time.
    preadmission_events += [
        (-10 + n, stored_hour, f"e{n}", value + n) for n in range(6) for stored_hour, value in ((-4, 300), (-3, 100))
    ]
    rows = [
        template.assign(
            time=get_time(hour),
            available_at=get_time(stored_hour) if stored_hour else pd.NaT,
            event_id=event_id,
            value=str(value),
        )
        for hour, stored_hour, event_id, value in preadmission_events
    ]
    tables["events"] = pd.concat([tables["events"].assign(event_id=""), *rows], ignore_index=True)
    dataset = build(write_csvs(tmp_path, tables), "--lookback-hours", 24)
    events = read_events_table(dataset).query("charted < 0")
    assert events[["hour", "value"]].values.tolist() == [[0, 200], *([0, 100 + n] for n in range(6)), [2, 40]]

    model_path = train(dataset) / "model"
    batch = run_predict(model_path, dataset, tmp_path / "rows.parquet")
    model = load_model(model_path)
    assert_matches_batch(model.predict(tables["stays"], tables["events"]), batch)
    scorer = model.scorer()
    scorer.admit(tables["stays"])
    assert scorer.add(tables["events"].sample(frac=1, random_state=0)) == 1
    assert scorer.score(get_time(0.5)).hours_since_last_event.max() == 0.5
    for hour in (1, 2, 5):
        assert_matches_batch(scorer.score(get_time(hour)), batch)


def test_lookback_does_not_change_benchmark_samples(build, tmp_path):
    mimic = MimicBuilder().add_stay(1).add_stay(2).add_event(1, -3, HEART_RATE, "70").add_event(2, 20, HEART_RATE, "70")
    mimic.rows["CHARTEVENTS"][1]["CHARTTIME"] = mimic.rows["CHARTEVENTS"][2]["CHARTTIME"]
    raw = mimic.write(tmp_path / "raw")
    listfiles = []
    for hours, event_count in ((0, 2), (6, 4)):
        dataset = build(raw, "--lookback-hours", hours)
        assert len(read_events_table(dataset)) == event_count
        run_command("labels", "--dataset", dataset, "--out", tmp_path / "labels")
        listfiles.append((tmp_path / "labels/decompensation.csv").read_text())
    assert listfiles[0] == listfiles[1]

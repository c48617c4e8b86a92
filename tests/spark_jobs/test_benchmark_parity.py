"""Parity of labels and row counts with the benchmark's reference implementation."""

import gzip

import pytest

from efficare.tasks.builtin import TASKS
from tests.support.commands import read_json, run_command
from tests.support.processes import REPOSITORY

DATA = REPOSITORY / "tests/data"


@pytest.fixture(scope="module", params=["edge cases", "demo"])
def dataset_and_reference(request, build):
    if request.param == "demo":
        return request.getfixturevalue("demo_iii"), request.getfixturevalue("open_data") / "reference/mimic-iii-demo"
    return build(DATA / "edge-cases"), DATA / "edge-cases-reference"


def test_listfiles_match_reference(dataset_and_reference, tmp_path):
    dataset, reference = dataset_and_reference
    run_command("labels", "--dataset", dataset, "--out", tmp_path)
    for task in TASKS:
        expected = gzip.decompress((reference / f"{task.name}.csv.gz").read_bytes()).decode().splitlines()
        actual = (tmp_path / f"{task.name}.csv").read_text().splitlines()
        assert (actual if expected[0].startswith("split") else [line.split(",", 1)[1] for line in actual]) == expected


def test_row_counts_match_reference(dataset_and_reference):
    manifest = read_json(dataset_and_reference[0] / "manifest.json")
    counts = read_json(dataset_and_reference[1] / "counts.json")
    row_counts = {name.split(".")[0]: table for name, table in manifest["ledger"].items()}
    totals = {name: table["kept"] + sum(table["dropped"].values()) for name, table in row_counts.items()}
    assert totals == counts["source_rows"]
    for drop_reason, reference_key in {
        "no_admission_id": "empty_hadm",
        "admission_not_in_the_cohort": "no_hadm_in_stay",
        "names_another_icu_stay": "icustay_missing_in_stays",
    }.items():
        assert (
            sum(table["dropped"].get(drop_reason, 0) for table in row_counts.values())
            == counts["events"][reference_key]
        )
    assert list(manifest["cohort"].values())[:4] == [step["stays"] for step in counts["cohort"].values()]
    derived_event_keys = ("copied_to_another_stay", "split_into_two_numbers")
    stored_event_count = sum(table[count] for table in row_counts.values() for count in ("kept", *derived_event_keys))
    assert stored_event_count == sum(split["events"] for split in manifest["splits"].values())

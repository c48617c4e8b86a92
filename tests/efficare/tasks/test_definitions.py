"""Samples and labels of tasks defined by files or flags. In `make_export`, stay 100 + n lasts 48 + 6n hours."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from efficare.data.dataset import Dataset
from efficare.tasks.define import reapply_task_definitions
from efficare.tasks.registry import load_dataset_tasks
from tests.support.commands import get_error_message, read_json, read_output, run_command, run_subprocess
from tests.support.exports import get_time, make_export, write_csvs
from tests.support.mimic import write_splits
from tests.support.processes import REPOSITORY

STAY_IDS = range(101, 125)


@pytest.fixture(scope="module")
def raw_directory(tmp_path_factory):
    """Stay 102 is still in the unit, and its record ends at hour 42."""
    tables = make_export(24)
    tables["stays"].loc[1, ["discharged_at", "died_in_hospital"]] = None
    tables["events"].loc[tables["events"].time == get_time(40), "time"] = get_time(39.5)
    raw_directory = write_csvs(tmp_path_factory.mktemp("raw"), tables)
    write_splits(raw_directory / "splits.csv", train=range(1, 21), val=[21, 22], test=[23, 24])
    return raw_directory


@pytest.fixture(scope="module")
def shared_dataset(build, raw_directory):
    return build(raw_directory, "--splits", raw_directory / "splits.csv")


@pytest.fixture
def dataset(shared_dataset, tmp_path):
    return shutil.copytree(shared_dataset, tmp_path / "dataset")


@pytest.fixture
def write_labels(tmp_path):
    def write_labels(rows, **options):
        path = tmp_path / "labels.csv"
        path.write_text(rows if isinstance(rows, str) else pd.DataFrame(rows).to_csv(index=False, **options))
        return path

    return write_labels


def load_task_and_labels(dataset, name="custom"):
    """Return the task and its labels, indexed by stay_id and hour."""
    loaded_dataset = Dataset(dataset)
    (task,) = load_dataset_tasks(loaded_dataset, [name])
    stay_index, hour, label = task.get_samples(loaded_dataset.get_stay_arrays("all"))
    index = pd.MultiIndex.from_arrays([loaded_dataset.all_stays["stay_id"].to_numpy()[stay_index], hour])
    return task, pd.Series(label.tolist(), index).sort_index()


def define_task(dataset, *flags):
    run_command("task", "custom", "--dataset", dataset, *flags)
    return load_task_and_labels(dataset)


@pytest.mark.parametrize("column", ["hour", "time"])
def test_onset_task_samples_only_hours_before_onset(dataset, write_labels, column, capsys):
    hours = [10, 20.5, 30, 0, 1]
    onsets = {"stay_id": [101, 103, 103, 104, 999], column: hours if column == "hour" else list(map(get_time, hours))}
    _, labels = define_task(dataset, "--onsets", write_labels(onsets), "--horizon", 3)
    assert labels[101].to_dict() == {hour: hour >= 7 for hour in range(1, 10)}
    assert labels[103].to_dict() == {hour: hour >= 18 for hour in range(1, 21)}
    assert 104 not in labels
    assert labels[105].to_dict() == dict.fromkeys(range(1, 79), 0)
    assert labels[102].index.max() == 42 - 3
    assert "not in the dataset: 1 Rows after the first onset of their stay: 1" in read_output(capsys)


@pytest.mark.parametrize(
    ("flags", "onset_by_stay_id"),
    [
        (["--event", "heart rate", "--above", 80], {101: 39.5, 109: 12, 120: 1}),
        (["--event", "220045", "--equals", 75], {101: None, 103: 12}),
        (["--event", "pH", "--below", 7.13], {101: 3, 103: None}),  # available two hours after the draw
    ],
)
def test_event_onset_is_availability_time(dataset, flags, onset_by_stay_id):
    task, _ = define_task(dataset, *flags, "--horizon", 6)
    loaded_dataset = Dataset(dataset)
    onsets = pd.Series(
        task.get_onset_hours(loaded_dataset.get_stay_arrays("all")), loaded_dataset.all_stays["stay_id"].to_numpy()
    )
    assert onsets[list(onset_by_stay_id)].tolist() == [hour or np.inf for hour in onset_by_stay_id.values()]


def test_text_condition_is_case_insensitive_and_ignores_corrected_values(build, tmp_path):
    tables = make_export(12)
    events = tables["events"].assign(event_id=lambda rows: rows.index)
    events.loc[(events.name == "Rhythm") & (events.time == get_time(12)), "value"] = "Asystole"
    corrected = events.query("value == 'Asystole' and stay_id == 101").assign(value="Sinus", available_at=get_time(14))
    dataset = build(write_csvs(tmp_path, tables | {"events": pd.concat([events, corrected])}))
    _, labels = define_task(dataset, "--event", "Rhythm", "--equals", "asystole", "--horizon", 2)
    assert labels[102].tolist() == [0] * 9 + [1] * 2
    assert not labels[101].any()


def test_samples_end_when_qualifying_value_is_available(build, tmp_path):
    """Each lactate is drawn at hour 10, has a preliminary value at hour 11, and is finalized at hour 15."""
    tables = make_export(12)
    versions = {101: (6.1, 6.2), 102: (6.1, 1.6), 103: (1.6, 6.1), 104: (1.6, 1.7)}
    rows = [
        {
            "stay_id": stay_id,
            "time": get_time(10),
            "available_at": get_time(hour),
            "name": "Lactate",
            "value": value,
            "event_id": 1,
        }
        for stay_id, values in versions.items()
        for hour, value in zip((11, 15), values, strict=True)
    ]
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 13))
    dataset = build(write_csvs(tmp_path, tables | {"events": pd.DataFrame(rows)}), "--splits", splits)
    _, labels = define_task(dataset, "--event", "lactate", "--above", 4, "--horizon", 3)
    assert labels[101].tolist() == [0] * 7 + [1] * 3
    assert labels[102].tolist() == [0] * 10
    assert labels[103].tolist() == [0] * 11 + [1] * 3
    assert labels[104].tolist() == [0] * 72


def test_event_accepts_multiple_items_and_rejects_ambiguous_name(build, tmp_path, capsys):
    stays = make_export(12)["stays"]
    items = [
        (4, "chart", "heartrate", "bpm"),
        (2, "score", "heartrate", "bpm"),
        (6, "chart", "Pulse", "bpm"),
        (8, "chart", "Pulse", ""),
        (9, "chart", "Heart rate alarm", "/min"),
    ]
    events = pd.concat(
        stays[["stay_id"]].assign(time=get_time(hour), source=source, name=name, unit=unit, value=150)
        for hour, source, name, unit in items
    )
    splits = write_splits(tmp_path / "splits.csv", train=range(1, 13))
    dataset = build(write_csvs(tmp_path, {"stays": stays, "events": events}), "--splits", splits)
    command = ["task", "custom", "--dataset", dataset, "--above", 130, "--horizon", 1]
    assert "several sources (chart, score)" in get_error_message(*command, "--event", "heartrate")
    assert 'several units ("", bpm)' in get_error_message(*command, "--event", "pulse")
    assert "several units (/min, bpm)" in get_error_message(
        *command, "--event", "heartrate", "heart rate alarm", "--source", "chart"
    )
    capsys.readouterr()
    flags = ["--event", "heartrate", "--source", "chart", "--unit", "bpm", "--event", "pulse"]
    task, labels = define_task(dataset, *flags, "--above", 130, "--horizon", 1)
    assert labels[101].tolist() == [0, 0, 1]
    assert task.definition == "heartrate or pulse above 130.0 source chart unit bpm, within 1 hours"
    output = read_output(capsys)
    assert "Matched: heartrate (chart, bpm); Pulse (chart, bpm)." in output
    variants = output.partition("not matched: ")[2]
    assert all(item in variants for item in ("heartrate (score, bpm)", "Pulse (chart)", "Heart rate alarm"))


@pytest.mark.parametrize("column", ["hour", "time"])
def test_onset_before_admission_is_prevalent_and_onset_after_discharge_counts_within_horizon(
    dataset, write_labels, column
):
    hours = [-40_000.5, 66 + 2, 72 + 500]
    onsets = {"stay_id": [101, 103, 104], column: hours if column == "hour" else list(map(get_time, hours))}
    _, labels = define_task(dataset, "--onsets", write_labels(onsets), "--horizon", 6)
    assert 101 not in labels
    assert labels[103].tolist() == [0] * 61 + [1] * 5
    assert labels[104].tolist() == [0] * 72


def test_sentinel_time_means_no_onset(dataset, write_labels):
    onsets = "stay_id,time\n101,1900-01-01 00:00\n103,2024-03-15 10:00\n104,9999-12-31 00:00\n"
    assert define_task(dataset, "--onsets", write_labels(onsets), "--horizon", 6)[1][101].tolist() == [0] * 54
    command = ["task", "other", "--dataset", dataset, "--horizon", 6, "--onsets"]
    assert "line 2: hour may be a missing-value code" in get_error_message(
        *command, write_labels("stay_id,hour\n101,-1\n103,20\n")
    )
    assert "leading zeros" in get_error_message(*command, write_labels("stay_id,hour\n101,9\n103,20\n0104,3\n"))


def test_mortality_task_accepts_custom_hour(dataset):
    _, labels = define_task(dataset, "--outcome", "death", "--hour", 60)
    assert labels.to_dict() == {(stay, 60): stay % 2 for stay in STAY_IDS if stay > 102}


@pytest.mark.parametrize(
    ("cells", "flags", "kind", "class_names", "expected"),
    [
        (["yes", "No"], [], "binary", (), [1, 0]),
        ([True, False], [], "binary", (), [1, 0]),
        ([1.0, 0.0], [], "binary", (), [1, 0]),
        ([10, 2, 0], [], "multiclass", ("0", "2", "10"), [2, 1, 0]),
        ([10, 2, 0], ["--kind", "regression"], "regression", (), [10, 2, 0]),
        ([-1.5, 2], [], "regression", (), [-1.5, 2]),
        (["Home, with care", "Ward", "ward", "Ward"], [], "multiclass", ("Home, with care", "Ward"), [0, 1, 1, 1]),
        (["D\u00e9c\u00e8s", "De\u0301ce\u0300s", "Vie"], [], "multiclass", ("D\u00e9c\u00e8s", "Vie"), [0, 0, 1]),
        (["a; b", "b", ""], [], "multilabel", ("a", "b"), [[1, 1], [0, 1], [0, 0]]),
        (["a,b", "b", "a"], [], "multilabel", ("a", "b"), [[1, 1], [0, 1], [1, 0]]),
    ],
)
def test_task_type_is_inferred_from_labels(dataset, write_labels, cells, flags, kind, class_names, expected):
    rows = {"stay_id": STAY_IDS, "label": cells * (len(STAY_IDS) // len(cells))}
    task, labels = define_task(dataset, "--labels", write_labels(rows), *flags)
    assert (task.kind.name, task.kind.class_names) == (kind, class_names)
    assert labels.tolist()[: len(cells)] == expected
    assert labels.index[0] == (101, 54), "the sample hour defaults to the end of the stay"


def test_multilabel_accepts_one_row_per_label(dataset, write_labels):
    rows = {"stay_id": [*STAY_IDS, *STAY_IDS[::2]], "label": ["a"] * 24 + ["b"] * 12}
    _, labels = define_task(dataset, "--labels", write_labels(rows), "--kind", "multilabel")
    assert labels.tolist()[:2] == [[1, 1], [1, 0]]


def test_label_time_rounds_down_in_non_default_dialect(dataset, write_labels, capsys):
    rows = {
        "Stay ID": [101, 101, 101, 103, 103, 104, 105, 106],
        "Time": map(get_time, [5.99, 5.2, 0.5, 6, 7, 8, 8, 8]),
        "Label": [1.5, 1.5, 9, 2, None, 3, 3, 3],
    }
    _, labels = define_task(dataset, "--labels", write_labels(rows, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"))
    assert labels.to_dict() == {(101, 5): 1.5, (103, 6): 2, (104, 8): 3, (105, 8): 3, (106, 8): 3}
    assert "Rows without a label: 1" in read_output(capsys)


@pytest.mark.parametrize(
    ("column", "values", "kind"),
    [
        ("boolean_value", [True, False], "binary"),
        ("integer_value", [3, 1], "multiclass"),
        ("float_value", [1.0, 0.0], "regression"),
        ("categorical_value", ["None", "a;b"], "multiclass"),
    ],
)
def test_meds_label_column_determines_task_type(dataset, tmp_path, column, values, kind):
    rows = pd.DataFrame({"subject_id": [*range(1, 25), 1], "prediction_time": [get_time(24.5)] * 24 + [get_time(900)]})
    rows[["boolean_value", "integer_value", "float_value", "categorical_value"]] = None
    rows[column] = values * 12 + values[:1]
    (tmp_path / "meds/train").mkdir(parents=True)
    rows.to_parquet(tmp_path / "meds/train/0.parquet")
    task, labels = define_task(dataset, "--labels", tmp_path / "meds")
    assert task.kind.name == kind
    assert list(labels.index) == [(stay, 24) for stay in STAY_IDS]
    assert labels[101, 24] == labels[103, 24] != labels[102, 24]


def test_label_times_use_dataset_timezone(build, raw_directory, dataset, write_labels):
    berlin_dataset = build(raw_directory, "--splits", raw_directory / "splits.csv", "--timezone", "Europe/Berlin")
    local_time_path = write_labels("stay_id,time,label\n101,2024-03-14 18:30,1\n103,2024-03-14 18:30,0\n")
    assert list(define_task(berlin_dataset, "--labels", local_time_path)[1].index) == [(101, 10), (103, 10)]
    utc_path = write_labels("stay_id,time,label\n101,2024-03-14T17:30Z,1\n103,2024-03-14T17:30Z,0\n")
    assert "--timezone" in get_error_message("task", "custom", "--dataset", dataset, "--labels", utc_path)
    assert list(define_task(dataset, "--labels", utc_path, "--timezone", "Europe/Berlin")[1].index) == [
        (101, 10),
        (103, 10),
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("stay_id,hour,label\n101,5,1\n103,67,0\n", "labels.csv, line 3: the time is outside its stay"),
        ("stay_id,hour,label\n101,-1,1\n103,5,0\n", "labels.csv, line 2: the time is outside its stay"),
        ("stay_id,hour,label\n101,5.1,1\n103,5,0\n101,5.9,0\n", "labels.csv, line 4: conflicting label"),
        ("stay_id,label\n101,1\n103,1\n124,0\n", "labels.csv, line 2: from here on, the training split's"),
        ("stay_id,label\n101,1\n7,0\n8,0\n", "labels.csv, line 3: stay_id is not in the dataset"),
        ("stay_id,label\n101,SECRET\n103,other\n", "under 5 training patients have this label"),
        ("stay_id,hour,label\n101,,1\n103,5,0\n", "labels.csv, line 2: the time is empty"),
        ("stay_id,hour,time,label\n101,1,,1\n", "has both time and hour"),
        ("stay_id,outcome\n101,1\n", "has no column label"),
        ("id,label\n101,1\n", "has no column stay_id"),
    ],
)
def test_invalid_label_file_error_names_cause_and_omits_cell(dataset, write_labels, rows, expected):
    message = get_error_message("task", "custom", "--dataset", dataset, "--labels", write_labels(rows))
    assert expected in message
    assert "SECRET" not in message
    assert not (dataset / "tasks/custom").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("decompensation --outcome death --hour 5", "is reserved"),
        ("mortality --outcome death --hour 5", "is reserved"),
        ("caveats --outcome death --hour 5", "is reserved"),
        ("../up --outcome death --hour 5", "a letter followed by"),
        ("custom --event pH --above 7", "--event needs --horizon"),
        ("custom --outcome death --hour 5 --horizon 2", "--horizon cannot be used with --outcome"),
        ("custom --outcome death --hour 500", "no sample"),
        ("custom --event Hart --horizon 2", "the closest are: Heart Rate"),
        ("custom --event pH --above 9 --horizon 2", "no value of pH"),
        ("custom --event Rhythm --equals None --horizon 2", "no value of Rhythm"),
        ("decompensation --remove", "no custom task named decompensation"),
    ],
)
def test_invalid_flags_error_names_cause(dataset, arguments, expected):
    assert expected in get_error_message("task", *arguments.split(), "--dataset", dataset)


def test_task_can_be_listed_replaced_and_removed(dataset, capsys):
    define_task(dataset, "--outcome", "death", "--hour", 5)
    assert "pass --replace" in get_error_message(
        "task", "CUSTOM", "--dataset", dataset, "--outcome", "death", "--hour", 6
    )
    define_task(dataset, "--outcome", "death", "--hour", 6, "--replace")
    read_output(capsys)
    run_command("task", "--dataset", dataset)
    assert "custom binary death, asked at hour 6" in read_output(capsys)
    run_command("task", "custom", "--dataset", dataset, "--remove")
    assert len(load_dataset_tasks(Dataset(dataset))) == 4


def test_definitions_persist_after_rebuild_and_label_file_deletion(
    raw_directory, dataset, write_labels, tmp_path, capsys
):
    path = write_labels({"stay_id": STAY_IDS, "hour": 40, "label": [0, 1] * 12})
    _, expected = define_task(dataset, "--labels", path)
    run_command("task", "fast", "--dataset", dataset, "--event", "Heart Rate", "--above", 80, "--horizon", 6)
    _, event_labels = load_task_and_labels(dataset, "fast")
    path.unlink()
    run_command("build", "--input", raw_directory, "--dataset", dataset, "--seed", 3)
    pd.testing.assert_series_equal(load_task_and_labels(dataset)[1], expected)
    pd.testing.assert_series_equal(load_task_and_labels(dataset, "fast")[1], event_labels)

    run_command("build", "--input", write_csvs(tmp_path / "small", make_export(8)), "--dataset", dataset)
    assert "The task custom keeps its definition, but has no labels" in read_output(capsys)
    assert "custom is not valid for" in get_error_message(
        "train", "--dataset", dataset, "--tasks", "custom", "--run", tmp_path / "run"
    )
    run_command("build", "--input", raw_directory, "--dataset", dataset)
    pd.testing.assert_series_equal(load_task_and_labels(dataset)[1], expected)


def test_definition_with_string_instead_of_list_is_migrated_and_reapplied(tmp_path):
    previous_path = REPOSITORY / "tests/data/format-2/dataset"
    dataset = shutil.copytree(previous_path, tmp_path / "dataset")
    assert not list(reapply_task_definitions(previous_path, Dataset(dataset), ["fast"]))
    assert read_json(dataset / "tasks/fast/task.json")["origin"]["definition"]["event"] == ["Heart Rate"]
    actual, expected = (load_task_and_labels(path, "fast")[0] for path in (dataset, previous_path))
    assert actual.fingerprint == expected.fingerprint


def test_task_modules_import_without_torch_and_scipy_optimize():
    script = "import sys, efficare.tasks.define; print(sorted({'torch', 'scipy.optimize'} & set(sys.modules)))"
    assert run_subprocess(sys.executable, "-c", script).strip() == "[]"

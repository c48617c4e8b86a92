"""Stored JSON round-trips through its schema, and a field of the wrong type raises a one-line InputError."""

import json
import shutil
from pathlib import Path

import pytest

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import DATASET_FORMAT, Dataset
from efficare.tasks.stored import TASK_FORMAT, load_task_metadata
from efficare.utils.errors import InputError

FIXTURES = Path(__file__).parents[1] / "data/format-3"
MANIFEST = "dataset/manifest.json"
MODEL = "run/model/model.json"
ONSET_TASK = "dataset/tasks/fast/task.json"
LABEL_TASK = "dataset/tasks/ward/task.json"
LOADERS = {MANIFEST: Dataset, MODEL: load_bundle, ONSET_TASK: load_task_metadata, LABEL_TASK: load_task_metadata}
WRITERS = {
    MANIFEST: lambda dataset, directory: DATASET_FORMAT.write_metadata(directory, dataset.manifest),
    MODEL: lambda bundle, directory: bundle.save(directory),
    ONSET_TASK: lambda metadata, directory: TASK_FORMAT.write_metadata(directory, metadata),
    LABEL_TASK: lambda metadata, directory: TASK_FORMAT.write_metadata(directory, metadata),
}


@pytest.mark.parametrize("file", LOADERS)
def test_schema_round_trip_preserves_keys_values_and_order(tmp_path, file):
    path = FIXTURES / file
    WRITERS[file](LOADERS[file](path.parent), tmp_path / "output")
    assert (tmp_path / "output" / path.name).read_text() == path.read_text()


@pytest.mark.parametrize(
    ("file", "section", "key", "value"),
    [
        (MANIFEST, "corpus", "tokens", "many"),
        (MANIFEST, "rules", "lab_delay_minutes", "120"),
        (MANIFEST, "rules", "unknown_rule", True),
        (MANIFEST, "ledger", "events.csv", []),
        (MODEL, "training", "run_id", 7),
        (MODEL, "calibration", "slope", "1.0"),
        (ONSET_TASK, "origin", "dialect", []),
    ],
)
def test_invalid_field_raises_one_line_error(tmp_path, file, section, key, value):
    path = shutil.copytree(FIXTURES, tmp_path / "stored") / file
    content = json.loads(path.read_text())
    content[section][key] = value
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="is damaged") as error:
        LOADERS[file](path.parent)
    assert str(path.parent) in str(error.value)
    assert "\n" not in str(error.value)

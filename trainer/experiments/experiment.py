"""A resumable directory of related runs, whose finished results are reused."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from efficare.artifacts import tracking
from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.evaluation.predictions import Predictions, predict_samples
from efficare.inference.context import InferenceContext
from efficare.utils.errors import InputError, require
from efficare.utils.outputs import write_file_atomically, write_json
from trainer.checkpoint import MODEL_DIRECTORY
from trainer.config import TrainConfig
from trainer.publish import Tracker
from trainer.run import run_training

# The files that a resumed experiment reuses: fold datasets, checkpoints and predictions.
RESULT_PATTERNS = ("fold-*/dataset", "*-[0-9]*/*.safetensors", "fold-*/predictions")


class Experiment:
    def __init__(
        self, record_path: Path, command: str, resume_config: dict[str, Any], tracking_uri: str | None
    ) -> None:
        """The file `record_path` stores `resume_config` and the id of the parent MLflow run."""
        resume_config = json.loads(json.dumps(resume_config))
        if not record_path.exists():
            results = (path for pattern in RESULT_PATTERNS for path in record_path.parent.glob(pattern))
            if result := next(results, None):
                raise InputError(
                    f"{record_path} is missing, so the data and config that produced {result} are unknown; "
                    f"delete {record_path.parent}, or pass another --out"
                )
            run_id = tracking.start_run(tracking_uri, command, resume_config)
            write_json(record_path, {"identity": resume_config, "run_id": run_id})
        stored = json.loads(record_path.read_text("utf-8"))
        expected = stored["identity"]
        changed = [name for name in resume_config | expected if resume_config.get(name) != expected.get(name)]
        require(not changed, f"{record_path.parent} holds runs with another {', '.join(changed)}; pass another --out")
        self.tracker = Tracker(tracking_uri, stored["run_id"])

    def train_and_predict(self, config: TrainConfig, dataset: Dataset) -> dict[str, Predictions]:
        """Train a model and return its predictions on the test split."""
        run_training(config, self.tracker.run_id)
        model = config.run / MODEL_DIRECTORY
        context = InferenceContext(str(model), load_bundle(model), dataset, "test")
        return predict_samples(context, context.get_labelled_tasks())

    def log_results(self, results: Path) -> None:
        tracking.log_file(self.tracker.run_id, results, self.tracker.uri)
        self.tracker.end_run("FINISHED")


def load_or_compute_predictions(
    directory: Path, task: str, compute: Callable[[], Mapping[str, Predictions]]
) -> Predictions:
    """Load the task's cached predictions. On a cache miss, call `compute` and cache every task that it returns."""
    if not (directory / f"{task}.safetensors").exists():
        for name, predicted in compute().items():
            columns = {key: column for key, column in vars(predicted).items() if column is not None}
            columns["stay"] = columns.pop("stay_index")
            columns["answer"] = columns.pop("prediction")
            with write_file_atomically(directory / f"{name}.safetensors") as temporary:
                contiguous = {key: np.ascontiguousarray(column) for key, column in columns.items()}
                temporary.write_bytes(safetensors.numpy.save(contiguous))
    stored = safetensors.numpy.load_file(directory / f"{task}.safetensors")
    return Predictions(stored.pop("stay"), prediction=stored.pop("answer"), **stored)

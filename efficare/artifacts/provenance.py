"""The schemas of the sections of model.json that describe how a model was trained."""

from typing import Literal, TypedDict

from efficare.utils.schemas import Schema


class Hyperparameters(Schema):
    """The fields of the training config that determine the model."""

    token_budget: int
    subword_buckets: int
    exclude: list[str]
    preset: str
    embeddings: str
    bins: str
    min_count: int
    tasks: list[str]
    without: list[str]
    batch_size: int | None
    learning_rate: float
    seed: int


class DataSummary(Schema):
    fingerprint: str
    format: str
    event_time: str
    split: str
    synthetic: bool
    training_stays: int
    training_hours: int


class Finding(TypedDict):
    item: str
    """The item name accepted by --exclude and --allow."""
    feature: str
    rule: str
    evidence: str
    status: Literal["unsettled", "allowed", "excluded", "listed"]
    """The resolution status. A "listed" finding is informational and does not fail the audit."""


class ParentModel(Schema):
    fingerprint: str
    run_id: str
    datasets: list[str]


class CalibrationData(Schema):
    fingerprint: str
    split: str
    stays: int


class TrainingSummary(Schema):
    epochs: int
    best_epoch: int
    run_id: str
    uncalibrated: dict[str, int]
    validation: dict[str, float]
    findings: list[Finding]
    parent: ParentModel | None = None
    calibrated_on: CalibrationData | None = None


class Provenance(Schema):
    settings: Hyperparameters
    data: DataSummary
    training: TrainingSummary

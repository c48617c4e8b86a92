"""The schema of a dataset's manifest.json. docs/formats.md describes its keys."""

from typing import TypedDict

from msgspec import field

from efficare.data.rules import EventRules
from efficare.io.dialect import DateOrder
from efficare.utils.schemas import Schema


class InputSummary(Schema):
    format: str
    fingerprint: str
    file_sizes: dict[str, int] = field(name="bytes")
    skipped_tables: list[str] = field(name="skipped")


class BuildSettings(Schema):
    """The flags of the build. The optional fields are specific to an input format."""

    event_time: str
    seed: int
    encoding: str
    date_order: DateOrder | None
    decimal: str | None
    timezone: str | None
    missing_codes: tuple[float, ...]
    true_values: tuple[float, ...]
    meds_admission: str | None = None
    meds_discharge: str | None = None
    meds_hospital_discharge: str | None = None
    meds_inputs: tuple[str, ...] | None = None
    times_have_offsets: bool | None = None


class DelayedLabs(Schema):
    event_count: int = field(name="events")
    inferred_items: list[str]


class ScoreScope(TypedDict, total=False):
    task: str | None
    first_hour: int | None


class RowCounts(Schema):
    rows: int
    kept: int
    dropped: dict[str, int]
    copied_to_another_stay: int
    split_into_two_numbers: int
    with_a_placeholder_for_a_store_time: int


class SplitSummary(Schema):
    stays: int
    patients: int
    events: int
    death_rate: float | None = field(name="died")
    samples: dict[str, int]
    mean_label: dict[str, float | None]


class CorpusSize(Schema):
    sentences: int
    tokens: int


class Manifest(Schema):
    format_version: int
    efficare_version: str
    input: InputSummary
    synthetic: bool
    settings: BuildSettings
    rules: EventRules
    delayed_labs: DelayedLabs
    accepted_checks: dict[str, str]
    score_scopes: dict[str, ScoreScope] = field(name="scores")
    corrected_events: int
    split: str
    cohort: dict[str, int]
    row_counts: dict[str, RowCounts] = field(name="ledger")
    notes: dict[str, int]
    fingerprint: str
    sources: list[str]
    format_sources: list[str]
    tasks: list[str]
    splits: dict[str, SplitSummary]
    corpus: CorpusSize
    # Only a migration sets these fields, so they are never written.
    converts_to_utc: bool = True
    has_private_bins: bool = True
    supports_resplit: bool = True

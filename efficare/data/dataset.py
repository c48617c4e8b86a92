"""A built dataset on disk. docs/formats.md describes its files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efficare.data.encoded import NO_EVENTS, EncodedEvents
from efficare.data.events import ITEM_SCHEMA
from efficare.data.manifest import Manifest
from efficare.data.migrations import upgrade_manifest, upgrade_stays, upgrade_vocabulary
from efficare.data.privacy import suppress_small_cell
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.utils.errors import InputError, require
from efficare.utils.locations import get_arrow_arguments, is_url, parse_location
from efficare.utils.outputs import DirectoryFormat

SPLITS = ("train", "val", "test")
SCORES_FILE = "scores.parquet"
MODEL_COLUMNS = ["stay", "hour", "item", "text", "value"]
CORRECTION_COLUMNS = ["counts_from", "replaced", "rank"]
DATASET_FORMAT = DirectoryFormat(
    name="dataset",
    version=3,
    metadata_file="manifest.json",
    file_patterns=(
        *("stays.parquet", "items.parquet", "vocabulary.parquet", SCORES_FILE),
        "vectors/fasttext-[0-9]*-*[0-9].safetensors",
        "vectors/.corpus-*/*",  # if FastText was killed
        *("tasks/*" + "/*" * depth for depth in range(1, 6)),  # a rebuild copies these recursively
        *(f"{directory}/part-{'[0-9]' * 5}.parquet" for directory in ("events/split=*", "texts", "corpus")),
    ),
    command="efficare build",
)


def describe_split(split: str) -> str:
    """Return the standard term for the split method that a manifest stores."""
    terms = {
        "seeded hash": "random split by patient",
        "choice of whole sites": "split by site",
        "benchmark": "the benchmark's predefined split",
        "table": "predefined split from a table",
    }
    return terms.get(split) or split.replace("cut in time", "temporal split").replace(
        "fold of whole", "fold of held-out"
    )


class Dataset:
    def __init__(self, path: str | Path) -> None:
        path = parse_location(path)
        self.manifest = DATASET_FORMAT.load_metadata(path, Manifest, upgrade_manifest)
        self.path = path.resolve()
        self.footers: dict[Path, pq.FileMetaData] = {}
        self.stay_arrays_by_split: dict[str, Stays] = {}
        self.sources: list[str] = self.manifest.sources
        self.fingerprint: str = self.manifest.fingerprint
        self.has_corrections: bool = self.manifest.corrected_events > 0
        self.model_columns = MODEL_COLUMNS + CORRECTION_COLUMNS * self.has_corrections
        self.rules = self.manifest.rules

    @contextmanager
    def wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{self.path} is damaged ({cause}); build it again") from None

    def read_table(self, name: str) -> pa.Table:
        with self.wrap_read_errors():
            return pq.read_table(**get_arrow_arguments(self.path / name), page_checksum_verification=True)

    @cached_property
    def all_stays(self) -> pa.Table:
        with self.wrap_read_errors():
            table = upgrade_stays(self.read_table("stays.parquet"))
            self.stay_arrays_by_split["all"] = Stays.from_table(table)
            table.select(["stay_id", "patient_id", "name", "split", "admitted_at", "ethnicity", "file", "row_group"])
        return table

    def get_stays(self, split: str) -> pa.Table:
        """Return the stays of `split`, which may be "all", in the storage order of their events."""
        return self.all_stays if split == "all" else self.all_stays.filter(pc.field("split") == split)

    def get_stay_arrays(self, split: str) -> Stays:
        """Return the stays of `split` as NumPy arrays."""
        if split not in self.stay_arrays_by_split:
            self.stay_arrays_by_split[split] = Stays.from_table(self.get_stays(split))
        return self.stay_arrays_by_split[split]

    @cached_property
    def patient_indices(self) -> np.ndarray:
        """A dense integer patient index for each row of `all_stays`."""
        return encode_patient_ids(self.all_stays)

    @property
    def times_are_utc(self) -> bool | None:
        """False if times are stored as in the input. None if unknown."""
        settings = self.manifest.settings
        if not self.manifest.converts_to_utc:
            return False if settings.timezone else None
        return bool(settings.timezone or settings.times_have_offsets)

    @cached_property
    def row_groups(self) -> dict[int, tuple[Path, int]]:
        """The file and index of each row group. A row group whose stays have no events is omitted."""
        nonempty_stays = self.all_stays.filter(pc.field("events") > 0)
        columns = (nonempty_stays[name].to_pylist() for name in ("row_group_id", "file", "row_group"))
        locations = {group: (file, index) for group, file, index in zip(*columns, strict=True)}
        return {group: (self.path / file, index) for group, (file, index) in locations.items()}

    def read_row_group(self, group: int, columns: list[str] = MODEL_COLUMNS) -> dict[str, np.ndarray]:
        path, index = self.row_groups[group]
        with self.wrap_read_errors(), open_event_file(path, self.footers.get(path)) as file:
            self.footers[path] = file.metadata
            return as_arrays(file.read_row_group(index, columns, use_threads=False))

    def create_reader(self, vocabulary: Vocabulary) -> Callable[[int], dict[str, np.ndarray]]:
        """Return a function that reads a row group, with its corrections and with item ids mapped to `vocabulary`."""
        map_ids = self.build_item_id_mapper(vocabulary)

        def read_events(group: int) -> dict[str, np.ndarray]:
            events = self.read_row_group(group, self.model_columns)
            return events | {"item": map_ids(events["item"])}

        return read_events

    def build_item_id_mapper(self, vocabulary: Vocabulary) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps this dataset's item ids to those of `vocabulary`."""
        ids = self.items["item"].to_numpy()
        model_ids = vocabulary.map_item_ids(self.items, ids)
        if np.array_equal(ids, model_ids):
            return lambda item: item
        return lambda item: model_ids.take(np.searchsorted(ids, item), mode="clip")

    @cached_property
    def items(self) -> pa.Table:
        """The item table, sorted by item id."""
        with self.wrap_read_errors():
            return self.read_table("items.parquet").select([*ITEM_SCHEMA.names, "item"])

    def read_texts(self, ids: np.ndarray) -> pa.Table:
        schema = pa.schema({"text": pa.int64(), "text_value": pa.string()})
        with self.wrap_read_errors():
            source = get_arrow_arguments(self.path / "texts")
            return pq.read_table(**source, schema=schema, filters=pc.field("text").isin(ids)).combine_chunks()

    def read_vocabulary(self) -> Vocabulary:
        with self.wrap_read_errors():
            return Vocabulary(upgrade_vocabulary(self.read_table("vocabulary.parquet")), self.sources)

    def list_caveats(self, with_split: bool = True) -> list[str]:
        """Return the caveats that must accompany any metric computed on this dataset."""
        notes = []
        if self.manifest.synthetic:
            notes.append("The data are synthetic: the results do not apply to real patients.")
        split = self.manifest.split
        if with_split and split != "benchmark":
            notes.append(f"Split method: {describe_split(split)}; this is not the MIMIC-III benchmark's split.")
        notes += [f"The check {check} failed, and was accepted." for check in self.manifest.accepted_checks]
        return [*notes, *self.describe_time_rules()]

    def describe_time_rules(self) -> list[str]:
        """Return a sentence for each event timing rule that the build applied."""
        labs = self.manifest.delayed_labs
        return self.rules.describe_time_rules(labs.event_count > 0, labs.inferred_items)


def encode_patient_ids(stays: pa.Table) -> np.ndarray:
    return stays["patient_id"].combine_chunks().dictionary_encode().indices.to_numpy()


def compute_death_rate(stays: pa.Table) -> float | None:
    """Return the mortality of stays of any length with a known outcome, or None if there are too few patients."""
    labelled_stays = stays.filter(pc.field("mortality").is_valid())
    return suppress_small_cell(pc.mean(labelled_stays["mortality"]).as_py(), len(labelled_stays["patient_id"].unique()))


def select_one_stay_per_patient(stays: pa.Table) -> np.ndarray:
    """Return the ascending row indices of one stay per patient. Stays are in hash order, so the choice is arbitrary."""
    return np.sort(np.unique(encode_patient_ids(stays), return_index=True)[1])


def open_event_file(path: Path, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        **get_arrow_arguments(path), metadata=footer, page_checksum_verification=True, pre_buffer=is_url(path)
    )


def as_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    return {name: table[name].to_numpy() for name in table.column_names}


def encode_row_group(
    columns: dict[str, np.ndarray] | None, vocabulary: Vocabulary, stays: Stays
) -> list[EncodedEvents]:
    """Return the events of each of `stays`. `columns` is their row group, or None if it has no events."""
    events, stay = (vocabulary.encode(columns), columns["stay"]) if columns else (NO_EVENTS, NO_EVENTS.hour)
    starts, stops = (np.searchsorted(stay, stays.stay, side) for side in ("left", "right"))  # type: ignore[call-overload]
    is_complete = (stay[:-1] <= stay[1:]).all() and np.array_equal(stops - starts, stays.events)
    require(is_complete, "the dataset's events and stays do not match; build it again")
    return list(map(events.take, map(slice, starts, stops, strict=True)))

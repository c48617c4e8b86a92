"""The adapter for the PhysioNet/CinC Challenge 2012, which has one file per stay with its first 48 hours."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from efficare.adapters.base import EventSource, SourceData
from efficare.adapters.config import BuildConfig
from efficare.adapters.mimic import SOURCES
from efficare.data.alignment import RawEvents, get_row_stay_pairs
from efficare.data.events import AGE_CAP_YEARS, ITEM_SCHEMA, parse_values
from efficare.data.row_status import RowStatus
from efficare.io.arrays import find_indices
from efficare.io.columns import FLAG, NON_NULL_INTEGER, NUMBER
from efficare.io.sources import iter_text_files
from efficare.io.table import Table
from efficare.io.text import TEXT
from efficare.utils.errors import require

OBSERVED_HOURS = 48
ROW_PATTERN = rb"\d{1,3}:[0-5]\d,[ !#-+\--~]{0,100},[ !#-+\--~]{0,100}"
RECORD_PATTERN = re.compile(rb"(?:%s\n)*+" % ROW_PATTERN)
RECORDS_PER_BLOCK = 1000
ROWS_PER_RECORD = 440
OUTCOMES = {
    "recordid": NON_NULL_INTEGER,
    "in_hospital_death": FLAG,
    "survival": NUMBER.as_optional(),
    "length_of_stay": NUMBER.as_optional(),
}
STAY_DESCRIPTORS = ("RecordID", "Age", "Gender")
NULLABLE_DESCRIPTORS = ("Height", "Weight", "ICUType")
ICU_TYPE_NAMES = {1: "Coronary care", 2: "Cardiac surgery recovery", 3: "Medical", 4: "Surgical"}
LABS = {
    *("Albumin", "ALP", "ALT", "AST", "Bilirubin", "BUN", "Cholesterol", "Creatinine", "Glucose", "HCO3", "HCT", "K"),
    *("Lactate", "Mg", "Na", "PaCO2", "PaO2", "pH", "Platelets", "SaO2", "TroponinI", "TroponinT", "WBC"),
}


@dataclass(frozen=True)
class RecordBlock:
    """A block of stay records, without their header lines."""

    records: tuple[bytes, ...]
    input_bytes: int

    def read(self) -> pa.RecordBatch:
        types = dict.fromkeys(("hour", "minute", "name", "value"), TEXT) | {"hour": pa.int64(), "minute": pa.int64()}
        text = re.sub(rb"(?m)^(\d+):", rb"\1,", b"".join(self.records))
        rows = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=len(text) + 1, use_threads=False),
            convert_options=pyarrow.csv.ConvertOptions(column_types=types),
        )
        ids = [parse_descriptor(record, "RecordID") for record in self.records]
        record_id = np.repeat(ids, [record.count(b"\n") for record in self.records]).astype(np.int64)
        return rows.append_column("record_id", [record_id]).combine_chunks().to_batches()[0]


@dataclass(frozen=True)
class RecordSet:
    path: Path
    estimated_rows: int = 0

    def iter_records(self) -> Iterator[bytes]:
        for name, content in iter_text_files(self.path):
            lines = [line.strip() for line in re.sub(rb" +, *|, +", b",", content).splitlines()]
            record = b"".join(line + b"\n" for line in lines[1:] if line.strip(b","))
            if not RECORD_PATTERN.fullmatch(record):
                for line_number, line in enumerate(lines[1:], start=2):
                    message = f"{self.path}, {name}, line {line_number}: is not HH:MM,Parameter,Value; correct the row"
                    require(not line.strip(b",") or re.fullmatch(ROW_PATTERN, line), message)
            require(parse_descriptor(record, "RecordID") > 0, f"{self.path}, {name} has no RecordID; download it again")
            yield record

    def iter_blocks(self) -> Iterator[RecordBlock]:
        for block in itertools.batched(self.iter_records(), RECORDS_PER_BLOCK, strict=False):
            yield RecordBlock(block, sum(map(len, block)) // (1 if self.path.is_dir() else 5))


def parse_descriptor(record: bytes, name: str) -> float:
    """Return the record's general descriptor `name`, or NaN if it is missing or -1 (unknown)."""
    match = re.search(rb"(?m)^0?0:00,%s,(\d+(?:\.\d*)?)$" % name.encode(), record)
    return float(match[1]) if match else np.nan


def find_record_sets(path: Path) -> dict[str, Path]:
    """Return the path of each record set by letter, preferring an extracted directory to its archive."""
    set_paths: dict[str, Path] = {}
    for letter, suffix in itertools.product("abc", ("", ".tar.gz", ".zip")):
        if (set_path := path / f"set-{letter}{suffix}").exists():
            set_paths.setdefault(letter, set_path)
    return set_paths


def matches_format(path: Path) -> bool:
    return bool(find_record_sets(path))


def extract_source_data(config: BuildConfig) -> SourceData:
    parts = []
    chunks = []
    files = []
    for letter, path in find_record_sets(config.input).items():
        records = RecordSet(path).iter_records()
        descriptors = [[parse_descriptor(record, name) for name in STAY_DESCRIPTORS] for record in records]
        require(descriptors, f"{path} contains no records; download it again")
        part = pd.DataFrame(descriptors, columns=["stay_id", "age", "male"]).astype({"stay_id": np.int64})
        chunks.append(RecordSet(path, len(part) * ROWS_PER_RECORD))
        files += sorted(path.rglob("*.txt")) if path.is_dir() else [path]
        if (outcomes := config.input / f"Outcomes-{letter}.txt").exists():
            rows = Table(outcomes, OUTCOMES, config.dialect).read(unique="recordid")
            rows = rows.set_index("recordid").astype(float).reindex(part.stay_id).reset_index()
            part["mortality"] = rows.in_hospital_death
            survival = rows.survival
            part["survival_days"] = survival.where(survival >= 0).mask(survival == -1, np.inf)
            part["hospital_days"] = rows.length_of_stay.where(rows.length_of_stay >= 0)
            files.append(outcomes)
        parts.append(part)
    stays = pd.concat(parts, ignore_index=True)
    require(stays.stay_id.is_unique, f"{config.input} has a duplicate RecordID; keep one file for each")
    stays = stays.assign(
        patient_id=stays.stay_id,
        admitted_at=pd.Timestamp(0),
        hours=float(OBSERVED_HOURS),
        ended=False,
        age=stays.age.clip(upper=AGE_CAP_YEARS),
        sex=stays.male.map({0: "F", 1: "M"}),
    )
    event_source = EventSource("records", chunks, partial(to_events, pa.array(stays.stay_id.to_numpy())))
    cohort_counts = {"all stays": len(stays)}
    return SourceData("PhysioNet 2012", stays, [event_source], files, cohort_counts, SOURCES, labs_are_delayed=False)


def to_events(stay_ids: pa.Array, block: pa.RecordBatch) -> RawEvents:
    names = block["name"].dictionary.to_pylist()
    item = block["name"].indices.to_numpy()
    unique_strings = block["value"].dictionary
    value = block["value"].indices.to_numpy()
    number = parse_values(unique_strings).number[value]

    def has_name(*requested_names: str) -> np.ndarray:
        return np.isin(names, requested_names)[item]

    status = np.select(
        [has_name(""), has_name(*STAY_DESCRIPTORS), has_name(*NULLABLE_DESCRIPTORS) & (number == -1)],
        [RowStatus.NO_NAME, RowStatus.DESCRIBES_THE_STAY, RowStatus.MARKED_AS_UNKNOWN],
    ).astype(np.int8)
    # ICUType is categorical but coded as a number, so replace it with its name.
    icu_type_index = find_indices(pa.array(number), pa.array(list(ICU_TYPE_NAMES), pa.float64()))
    value = np.where(has_name("ICUType") & (icu_type_index >= 0), len(unique_strings) + icu_type_index, value)
    return RawEvents(
        status=status,
        pairs=get_row_stay_pairs(status, find_indices(block["record_id"], stay_ids)),
        charted=(block["hour"].to_numpy() * 60 + block["minute"].to_numpy()) * 60_000_000,
        item=item,
        items=pa.Table.from_pylist([describe_item(name) for name in names], ITEM_SCHEMA),
        value=pa.DictionaryArray.from_arrays(value, [*unique_strings.to_pylist(), *ICU_TYPE_NAMES.values()]),
    )


def describe_item(name: str) -> dict[str, object]:
    source = "lab" if name in LABS else "output" if name == "Urine" else "chart"
    role = {"role": name.lower(), "role_factor": 1.0} if name in ("Weight", "Height") else {}
    return {"source": source, "key": name, "name": name, "unit": "", **role}

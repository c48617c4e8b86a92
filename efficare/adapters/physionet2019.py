"""The adapter for the PhysioNet/CinC Challenge 2019: one file per patient, with a row and sepsis label per hour."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from efficare.adapters.base import EventSource, FormatTask, SourceData
from efficare.adapters.config import BuildConfig
from efficare.data.alignment import RawEvents, get_row_stay_pairs
from efficare.data.events import AGE_CAP_YEARS, HOUR_MICROSECONDS, ITEM_SCHEMA
from efficare.io.arrays import find_indices
from efficare.io.sources import iter_text_files
from efficare.tasks.base import Samples
from efficare.tasks.custom import SEPSIS
from efficare.utils.errors import InputError, require

SUFFIX = ".psv"
VITAL_SIGNS = ("HR", "O2Sat", "Temp", "SBP", "MAP", "DBP", "Resp", "EtCO2")
LABS = (
    *("BaseExcess", "HCO3", "FiO2", "pH", "PaCO2", "SaO2", "AST", "BUN", "Alkalinephos", "Calcium", "Chloride"),
    *("Creatinine", "Bilirubin_direct", "Glucose", "Lactate", "Magnesium", "Phosphate", "Potassium"),
    *("Bilirubin_total", "TroponinI", "Hct", "Hgb", "PTT", "WBC", "Fibrinogen", "Platelets"),
)
# These columns repeat in every row. Each becomes a single event at admission.
ADMISSION_COLUMNS = ("Unit1", "Unit2", "HospAdmTime")
INPUTS = (*VITAL_SIGNS, *LABS, *ADMISSION_COLUMNS)
COLUMNS = (*VITAL_SIGNS, *LABS, "Age", "Gender", *ADMISSION_COLUMNS, "ICULOS", "SepsisLabel")
HEADER = "|".join(COLUMNS).encode()
RECORDS_PER_BLOCK = 2000
HOSPITAL_B_FIRST_PATIENT_ID = "p100000"


def parse_psv(text: bytes) -> pa.Table:
    return pyarrow.csv.read_csv(
        pa.py_buffer(text),
        pyarrow.csv.ReadOptions(column_names=COLUMNS, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter="|"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(COLUMNS, pa.float64())),
    )


@dataclass(frozen=True)
class RecordBlock:
    """A block of patient files, without their header lines."""

    path: Path
    patient_lines: tuple[tuple[str, list[bytes]], ...]
    input_bytes: int

    def read(self) -> pa.RecordBatch:
        """Return the rows, with added columns `patient` and `row` (the zero-based index within each file)."""
        patients, files = zip(*self.patient_lines, strict=True)
        try:
            rows = parse_psv(b"\n".join(itertools.chain.from_iterable(files)))
        except pa.ArrowInvalid:
            location = self.locate_first_invalid_line()
            raise InputError(f"{location}: expected {len(COLUMNS)} pipe-separated numbers; correct the row") from None
        lengths = np.array(list(map(len, files)))
        file_index = np.repeat(np.arange(len(files), dtype=np.int32), lengths)
        rows = rows.append_column("patient", pa.DictionaryArray.from_arrays(file_index, pa.array(patients)))
        rows = rows.append_column("row", [np.arange(len(file_index)) - (np.cumsum(lengths) - lengths)[file_index]])
        return rows.combine_chunks().to_batches()[0]

    def locate_first_invalid_line(self) -> str:
        def is_invalid(text: bytes) -> bool:
            try:
                return not len(parse_psv(text + b"\n"))
            except pa.ArrowInvalid:
                return True

        patient, lines = next(entry for entry in self.patient_lines if is_invalid(b"\n".join(entry[1])))
        return self.locate_row(patient, next(row for row, line in enumerate(lines) if is_invalid(line)))

    def locate_row(self, patient: str, row: int) -> str:
        return f"{self.path}, {patient}{SUFFIX}, line {row + 2}"


@dataclass(frozen=True)
class RecordSet:
    """A directory or archive of patient files."""

    path: Path
    estimated_rows: int = 0

    def iter_files(self) -> Iterator[tuple[str, list[bytes]]]:
        for name, content in iter_text_files(self.path, SUFFIX):
            header, *lines = content.removeprefix(b"\xef\xbb\xbf").split() or [b""]
            require(header == HEADER, f"{self.path}, {name}, line 1: is not the challenge's header; download it again")
            require(lines, f"{self.path}, {name} has no rows; download it again")
            yield name.removesuffix(SUFFIX), lines

    def iter_blocks(self) -> Iterator[RecordBlock]:
        for block in itertools.batched(self.iter_files(), RECORDS_PER_BLOCK, strict=False):
            size = sum(len(line) for _, lines in block for line in lines)
            yield RecordBlock(self.path, block, size if self.path.is_dir() else size // 10)


def find_record_sets(path: Path) -> list[Path]:
    """Return the paths of the record sets, preferring extracted directories to their archives."""
    if path.is_file():
        return [path] if path.name.startswith("training") and path.name.endswith((".tar.gz", ".zip")) else []
    if any(path.glob(f"[!.]*{SUFFIX}")):
        return [path]
    candidates = filter(Path.is_dir, sorted(path.glob("training*")))
    directories = [directory for directory in candidates if any(directory.rglob(f"*{SUFFIX}"))]
    return directories or sorted([*path.glob("training*.tar.gz"), *path.glob("training*.zip")])


def matches_format(path: Path) -> bool:
    return bool(find_record_sets(path))


def extract_source_data(config: BuildConfig) -> SourceData:
    parts = []
    chunks = []
    files = []
    for path in find_record_sets(config.input):
        blocks = [read_labelled_rows(block) for block in RecordSet(path).iter_blocks()]
        require(blocks, f"{path} contains no {SUFFIX} files; download it again")
        parts += blocks
        chunks.append(RecordSet(path, sum(map(len, blocks)) * len(VITAL_SIGNS)))
        files += sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path]
    rows = pd.concat(parts, ignore_index=True)
    stay_index = np.cumsum(rows.row.to_numpy() == 0) - 1
    first_rows = rows[rows.row == 0].reset_index(drop=True)
    require(first_rows.patient.is_unique, f"{config.input} has a duplicate patient file; keep one of each")
    stays = pd.DataFrame(
        {
            "stay_id": first_rows.patient,
            "patient_id": first_rows.patient,
            "site": np.where(first_rows.patient < HOSPITAL_B_FIRST_PATIENT_ID, "A", "B"),
            "admitted_at": pd.Timestamp(0),
            "hours": rows.ICULOS.groupby(stay_index).max(),
            # A septic patient's record is truncated soon after onset, so its length is not the length of stay.
            "ended": False,
            "age": first_rows.Age.clip(upper=AGE_CAP_YEARS),
            "sex": first_rows.Gender.map({0: "F", 1: "M"}),
        }
    )
    event_source = EventSource("values", chunks, partial(to_events, pa.array(first_rows.patient.tolist())))
    samples = Samples(stay_index, rows.ICULOS.to_numpy(np.int32), rows.SepsisLabel.to_numpy())
    tasks = [FormatTask("sepsis", SEPSIS, samples)]
    counts = {"all stays": len(stays)}
    return SourceData("PhysioNet 2019", stays, [event_source], files, counts, labs_are_delayed=False, tasks=tasks)


def read_labelled_rows(block: RecordBlock) -> pd.DataFrame:
    rows = block.read().select(["patient", "row", "Age", "Gender", "ICULOS", "SepsisLabel"]).to_pandas()
    previous_hour = rows.ICULOS.shift().mask(rows.row == 0, 0)
    error_masks = {
        "ICULOS is not a whole hour after the one before it": ~(previous_hour < rows.ICULOS) | (rows.ICULOS % 1 != 0),
        "SepsisLabel is neither 0 nor 1": ~rows.SepsisLabel.isin([0, 1]),
    }
    for message, is_invalid in error_masks.items():
        if is_invalid.any():
            invalid_row = rows[is_invalid].iloc[0]
            raise InputError(f"{block.locate_row(invalid_row.patient, invalid_row.row)}: {message}; correct the row")
    return rows.astype({"patient": str})


def to_events(stay_ids: pa.Array, block: pa.RecordBatch) -> RawEvents:
    """Return one event per non-missing cell. The row with ICULOS = t becomes available at hour t."""
    cells = np.column_stack([block[name].to_numpy(zero_copy_only=False) for name in INPUTS])
    is_at_admission = np.isin(INPUTS, ADMISSION_COLUMNS)
    cells[np.ix_(block["row"].to_numpy() > 0, is_at_admission)] = np.nan
    row, item = np.nonzero(~np.isnan(cells))
    hour = np.where(is_at_admission[item], 0, block["ICULOS"].to_numpy()[row]).astype(np.int64)
    values = pa.array(cells[row, item]).dictionary_encode()
    status = np.zeros(len(row), np.int8)
    items = [{"source": "lab" if name in LABS else "chart", "key": name, "name": name, "unit": ""} for name in INPUTS]
    return RawEvents(
        status=status,
        pairs=get_row_stay_pairs(status, find_indices(block["patient"], stay_ids)[row]),
        charted=hour * HOUR_MICROSECONDS,
        item=item.astype(np.int32),
        items=pa.Table.from_pylist(items, ITEM_SCHEMA),
        value=pa.DictionaryArray.from_arrays(values.indices, values.dictionary.cast(pa.string())),
    )

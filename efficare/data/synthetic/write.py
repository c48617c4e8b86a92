"""Generation and writing of synthetic MIMIC-III tables. Patients are generated in chunks, to bound memory use."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.csv
from isal import igzip

from efficare.data.benchmark import PHENOTYPE_COUNT, get_phenotypes_by_code
from efficare.data.config import SynthConfig
from efficare.data.synthetic.catalog import build_item_catalog, generate_events
from efficare.data.synthetic.trajectories import DAY, HOUR, Trajectories, simulate_trajectories
from efficare.utils.console import log_info, track_progress
from efficare.utils.outputs import DirectoryFormat
from efficare.utils.workers import get_cpu_count, map_in_threads

PATIENTS_PER_CHUNK = 100
HEADERS = {
    "PATIENTS": "SUBJECT_ID GENDER DOB DOD DOD_HOSP DOD_SSN EXPIRE_FLAG",
    "ADMISSIONS": "SUBJECT_ID HADM_ID ADMITTIME DISCHTIME DEATHTIME ADMISSION_TYPE ADMISSION_LOCATION "
    "DISCHARGE_LOCATION INSURANCE LANGUAGE RELIGION MARITAL_STATUS ETHNICITY EDREGTIME EDOUTTIME DIAGNOSIS "
    "HOSPITAL_EXPIRE_FLAG HAS_CHARTEVENTS_DATA",
    "ICUSTAYS": "SUBJECT_ID HADM_ID ICUSTAY_ID DBSOURCE FIRST_CAREUNIT LAST_CAREUNIT FIRST_WARDID LAST_WARDID "
    "INTIME OUTTIME LOS",
    "DIAGNOSES_ICD": "SUBJECT_ID HADM_ID SEQ_NUM ICD9_CODE",
    "D_ICD_DIAGNOSES": "ICD9_CODE SHORT_TITLE LONG_TITLE",
    "D_ITEMS": "ITEMID LABEL ABBREVIATION DBSOURCE LINKSTO CATEGORY UNITNAME PARAM_TYPE CONCEPTID",
    "D_LABITEMS": "ITEMID LABEL FLUID CATEGORY LOINC_CODE",
    "CHARTEVENTS": "SUBJECT_ID HADM_ID ICUSTAY_ID ITEMID CHARTTIME STORETIME CGID VALUE VALUENUM VALUEUOM "
    "WARNING ERROR RESULTSTATUS STOPPED",
    "LABEVENTS": "SUBJECT_ID HADM_ID ITEMID CHARTTIME VALUE VALUENUM VALUEUOM FLAG",
    "OUTPUTEVENTS": "SUBJECT_ID HADM_ID ICUSTAY_ID CHARTTIME ITEMID VALUE VALUEUOM STORETIME CGID STOPPED "
    "NEWBOTTLE ISERROR",
}
SYNTHETIC_FORMAT = DirectoryFormat(
    name="synthetic data",
    version=1,
    metadata_file="SYNTHETIC.json",
    file_patterns=tuple(name + suffix for name in HEADERS for suffix in (".csv", ".csv.gz")),
    command="efficare synth",
    private=False,
)
OTHER_CODES = ["042", "2859", "311", "53081", "V5861", "E8788"]
ETHNICITIES = ["WHITE", "BLACK/AFRICAN AMERICAN", "HISPANIC OR LATINO", "ASIAN", "UNKNOWN/NOT SPECIFIED"]

Columns = dict[str, pa.Array | np.ndarray | list]
TableGenerator = Callable[[Trajectories, np.random.Generator], Columns]


def to_timestamps(seconds: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    return pa.array(seconds, pa.timestamp("s"), mask=missing)


def find_first_and_last_rows(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, first, counts = np.unique(ids, return_index=True, return_counts=True)
    return first, first + counts - 1


def build_patients(trajectories: Trajectories, _: np.random.Generator) -> Columns:
    first, last = find_first_and_last_rows(trajectories.subject_id)
    died = trajectories.died[last]
    day_of_death = to_timestamps(died // DAY * DAY, died < 0)
    return {
        "SUBJECT_ID": trajectories.subject_id[first],
        "GENDER": np.where(trajectories.female[first], "F", "M"),
        "DOB": to_timestamps(trajectories.born[first]),
        "DOD": day_of_death,
        "DOD_HOSP": day_of_death,
        "EXPIRE_FLAG": (died >= 0).astype(int),
    }


def build_admissions(trajectories: Trajectories, _: np.random.Generator) -> Columns:
    first, last = find_first_and_last_rows(trajectories.hadm_id)
    died = trajectories.died[last]
    return {
        "SUBJECT_ID": trajectories.subject_id[first],
        "HADM_ID": trajectories.hadm_id[first],
        "ADMITTIME": to_timestamps(trajectories.intime[first] - 5 * HOUR),
        "DISCHTIME": to_timestamps(trajectories.dischtime[last]),
        "DEATHTIME": to_timestamps(died, died < 0),
        "ETHNICITY": np.array(ETHNICITIES)[np.maximum(0, trajectories.subject_id[first] % 13 - 8)],
        "HOSPITAL_EXPIRE_FLAG": (died >= 0).astype(int),
    }


def build_icu_stays(trajectories: Trajectories, _: np.random.Generator) -> Columns:
    return {
        "SUBJECT_ID": trajectories.subject_id,
        "HADM_ID": trajectories.hadm_id,
        "ICUSTAY_ID": trajectories.icustay_id,
        "FIRST_CAREUNIT": ["MICU"] * len(trajectories.intime),
        "LAST_CAREUNIT": np.where(trajectories.transferred, "SICU", "MICU"),
        "FIRST_WARDID": np.full(len(trajectories.intime), 52),
        "LAST_WARDID": np.where(trajectories.transferred, 33, 52),
        "INTIME": to_timestamps(trajectories.intime),
        "OUTTIME": to_timestamps(trajectories.outtime),
        "LOS": np.round((trajectories.outtime - trajectories.intime) / DAY, 4),
    }


@cache
def group_codes_by_phenotype() -> list[list[str]]:
    codes = get_phenotypes_by_code(9)
    groups = [[code for code in codes if codes[code] == phenotype] for phenotype in range(PHENOTYPE_COUNT)]
    return [*groups, OTHER_CODES]


def build_diagnoses(trajectories: Trajectories, rng: np.random.Generator) -> Columns:
    # Drop 10% of the phenotypes to simulate undercoding, and give every stay a diagnosis outside the 25 phenotypes.
    coded = trajectories.phenotypes & (rng.random(trajectories.phenotypes.shape) < 0.9)
    stay, phenotype = np.nonzero(np.column_stack([coded, np.ones(len(coded), bool)]))
    choices = [group_codes_by_phenotype()[index] for index in phenotype]
    return {
        "SUBJECT_ID": trajectories.subject_id[stay],
        "HADM_ID": trajectories.hadm_id[stay],
        "SEQ_NUM": np.arange(len(stay)) - np.searchsorted(stay, stay) + 1,
        "ICD9_CODE": [codes[rng.integers(len(codes))] for codes in choices],
    }


def build_dictionaries() -> dict[str, Columns]:
    chart, lab, output = map(build_item_catalog, ("chart", "lab", "output"))
    return {
        "D_ICD_DIAGNOSES": {"ICD9_CODE": [code for codes in group_codes_by_phenotype() for code in codes]},
        "D_ITEMS": {
            "ITEMID": np.concatenate([chart.item_id, output.item_id]),
            "LABEL": chart.label + output.label,
            "LINKSTO": ["chartevents"] * len(chart.label) + ["outputevents"] * len(output.label),
        },
        "D_LABITEMS": {"ITEMID": lab.item_id, "LABEL": lab.label},
    }


def create_event_generator(source: str, item_slice: slice = slice(None)) -> TableGenerator:
    return lambda trajectories, rng: generate_events(trajectories, source, item_slice, rng)


# As in the real CHARTEVENTS, a patient's rows are not contiguous: half the items are written in a second pass.
GENERATORS_BY_PASS: list[dict[str, TableGenerator]] = [
    {
        "PATIENTS": build_patients,
        "ADMISSIONS": build_admissions,
        "ICUSTAYS": build_icu_stays,
        "DIAGNOSES_ICD": build_diagnoses,
        "LABEVENTS": create_event_generator("lab"),
        "OUTPUTEVENTS": create_event_generator("output"),
        "CHARTEVENTS": create_event_generator("chart", slice(0, None, 2)),
    },
    {"CHARTEVENTS": create_event_generator("chart", slice(1, None, 2))},
]


def write_synthetic_data(config: SynthConfig) -> None:
    chunks = list(product(range(len(GENERATORS_BY_PASS)), range(0, config.patients, PATIENTS_PER_CHUNK)))
    row_counts = dict.fromkeys(HEADERS, 0)

    def assign_row_ids(tables: dict[str, Columns]) -> dict[str, pa.Table]:
        full_tables = {name: add_missing_columns(name, columns, row_counts[name]) for name, columns in tables.items()}
        for name, table in full_tables.items():
            row_counts[name] += table.num_rows
        return full_tables

    with SYNTHETIC_FORMAT.write_atomically(config.out) as output_directory, ExitStack() as stack:
        suffix = ".csv.gz" if config.gzip else ".csv"
        files = {name: stack.enter_context((output_directory / (name + suffix)).open("wb")) for name in HEADERS}
        advance = stack.enter_context(track_progress("Generating patients", len(chunks)))
        serialize = partial(serialize_csv, gzip=config.gzip)
        thread_count = min(get_cpu_count(), 8)
        for name, content in serialize(assign_row_ids(build_dictionaries())).items():
            files[name].write(content)
        generated_chunks = map(assign_row_ids, map_in_threads(partial(generate_chunk, config), chunks, thread_count))
        for chunk_index, contents in enumerate(map_in_threads(serialize, generated_chunks, thread_count)):
            for name, content in contents.items():
                files[name].write(content)
            advance(chunk_index)
        metadata = {"patients": config.patients, "seed": config.seed, "rows": row_counts}
        SYNTHETIC_FORMAT.write_metadata(output_directory, metadata)
    event_count = sum(count for name, count in row_counts.items() if name.endswith("EVENTS"))
    stay_count = row_counts["ICUSTAYS"]
    log_info(f"Generated {config.patients:,} patients, {stay_count:,} stays and {event_count:,} events in {config.out}")


def generate_chunk(config: SynthConfig, chunk: tuple[int, int]) -> dict[str, Columns]:
    pass_index, first_patient = chunk
    patient_count = min(PATIENTS_PER_CHUNK, config.patients - first_patient)
    trajectories = simulate_trajectories(first_patient, patient_count, config.seed)
    rng = np.random.default_rng([config.seed, first_patient, pass_index + 1])
    return {name: generate(trajectories, rng) for name, generate in GENERATORS_BY_PASS[pass_index].items()}


def add_missing_columns(name: str, columns: Columns, row_offset: int) -> pa.Table:
    row_count = len(next(iter(columns.values())))
    all_columns = {column_name: columns.get(column_name, pa.nulls(row_count)) for column_name in HEADERS[name].split()}
    table = pa.table({"ROW_ID": np.arange(row_count) + row_offset + 1, **all_columns})
    return table.replace_schema_metadata({"header": "yes"} if row_offset == 0 else None)


def serialize_csv(tables: dict[str, pa.Table], gzip: bool) -> dict[str, bytes]:
    """Serialize each table as CSV. Gzip members can be concatenated, so chunks are compressed in parallel."""
    contents = {}
    for name, table in tables.items():
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=bool(table.schema.metadata), batch_size=8192)
        pyarrow.csv.write_csv(table, sink, options)
        text = sink.getvalue()
        contents[name] = igzip.compress(memoryview(text), 2, mtime=0) if gzip else text
    return contents

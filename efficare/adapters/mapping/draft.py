"""`efficare inspect`: lists a directory's tables and columns and drafts a mapping, without showing cell values."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from efficare.adapters.config import InspectConfig
from efficare.adapters.mapping.adapter import find_builtin_mapping
from efficare.io.columns import normalize_column_name
from efficare.io.dialect import Dialect
from efficare.io.sources import get_table_name, has_extracted_copy, is_visible
from efficare.io.table import read_column_names
from efficare.utils.config import format_toml_value
from efficare.utils.console import log_info
from efficare.utils.errors import InputError, require
from efficare.utils.outputs import write_file_atomically

WRAP_WIDTH = 116
MAX_DIRECTORY_DEPTH = 2
# Patterns of typical column names for each mapping key. The first matching column is used.
COLUMN_NAME_PATTERNS = {
    "stay_id": r"(stay|icu|encounter|episode|case|admission)_?(id|no|nr|num|number|key)$",
    "patient_id": r"(patient|subject|person|pat)_?(id|no|nr|num|number|key)$|^mrn$|pid$",
    "site": r"^(site|hospital|centre|center|facility)(_?(id|name|code))?$",
    "admitted_at": r"^(icu_?|unit_?)?(admit|admission|in_?(time|dttm|at|ts))(?!.*(id|no|type|source|weight|height)$)",
    "discharged_at": r"^(icu_?|unit_?)?(disch|out_?(time|dttm|at|ts))(?!.*(status|location|weight|to)$)",
    "died_at": r"(died|death)_?(at|time|date|dttm|ts)|^dod$",
    "died_in_hospital": r"died(?!_?(at|time))|expire|mortality|deceased",
    "age": r"(^|_)age($|_)",
    "sex": r"sex|gender",
    "available_at": r"(store|entry|entered|result|available|revised|verified)\w*(time|at|dttm|ts|offset)$",
    "time": r"time|date|dttm|offset|_(at|ts)$",
    "name": r"name$|label$|category$|parameter|variable|^(item|test|analyte|drug)",
    "value": r"value|result$|dose$|amount$",
    "unit": r"^units?$|_units?$|uom$",
}
EVENT_KEYS = ("available_at", "time", "value", "name", "unit")
STAY_KEYS = tuple(key for key in COLUMN_NAME_PATTERNS if key not in EVENT_KEYS)
DRAFT_HEADER = """\
# A mapping for `efficare build --mapping`; see docs/mappings.md for the full format.
#
# Columns are inferred from their names alone, so check each one. Only the columns listed here are read.
# Uncomment a table's lines to use it as an input. Omit columns that are recorded retrospectively, such as a discharge
# status or a stop time, and set `available_at` for every table that records when a row was entered.
#
# A time is a column of timestamps, or an offset from admission: time = { minutes = "column" }

# Events up to this many hours before admission are available at hour 0.
lookback_hours = 0
"""


def inspect_tables(config: InspectConfig) -> None:
    require(config.input.is_dir(), f"{config.input} is not a directory; pass the one that contains your tables")
    dialect = Dialect(encoding=config.encoding)
    tables = {}
    for name, path in find_tables(config.input):
        try:
            column_names = read_column_names(path, dialect, {})
            description = ", ".join(column_names) or "It seems to have no header, so its first line is not shown."
        except InputError as error:
            column_names = []
            description = str(error)
        log_info(name + "\n" + textwrap.indent(textwrap.fill(description, WRAP_WIDTH), "    "))
        if column_names:
            tables[name] = column_names
    require(tables, f"{config.input} contains no readable CSV, Parquet or workbook table")
    if config.out.exists():
        log_info(f"{config.out} exists and was not overwritten. For a new mapping, pass a different --out.")
        return
    builtin_path = find_builtin_mapping(config.input)
    text = builtin_path.read_text("utf-8") if builtin_path else "\n".join(draft_mapping(tables)) + "\n"
    with write_file_atomically(config.out, private=False) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    origin = "a copy of the built-in mapping for this format" if builtin_path else "a draft to check and complete"
    log_info(f"Wrote {config.out}, {origin}. Then: efficare build --input {config.input} --mapping {config.out}")


def find_tables(root: Path, directory: Path | None = None) -> Iterator[tuple[str, Path]]:
    """Yield (mapping name, path) for each table. A directory of numbered parts or partitions is a single table."""
    for path in sorted((directory or root).iterdir()):
        relative = path.relative_to(root)
        if not is_visible(relative) or has_extracted_copy(path):
            continue
        if not path.is_dir():
            if name := get_table_name(path):
                yield relative.with_name(name).as_posix(), path
        elif is_partitioned_table(path):
            yield relative.as_posix(), path
        elif len(relative.parts) <= MAX_DIRECTORY_DEPTH:
            yield from find_tables(root, path)


def is_partitioned_table(directory: Path) -> bool:
    """Return whether the directory is one partitioned table. Part names may be patient ids, so are never listed."""
    paths = [path for path in directory.iterdir() if is_visible(Path(path.name))]
    names = [get_table_name(path) or path.name for path in paths if path.is_dir() or get_table_name(path)]
    return bool(names) and all(re.search(r"[\d=]", name) for name in names)


def infer_columns(keys: tuple[str, ...], column_names: list[str]) -> dict[str, str]:
    """Match each key to a column by name pattern, using each column at most once."""
    matches: dict[str, str] = {}
    for key in keys:
        pattern = COLUMN_NAME_PATTERNS[key]
        candidates = [column for column in column_names if re.search(pattern, normalize_column_name(column))]
        candidates.sort(key=lambda column: normalize_column_name(column) != key)
        if column := next((column for column in candidates if column not in matches.values()), None):
            matches[key] = column
    return matches


def format_key_value(key: str, column: str) -> str:
    value = format_toml_value(column)
    return f"{key} = {{ minutes = {value} }}" if "offset" in column.lower() else f"{key} = {value}"


def format_comment(text: str) -> list[str]:
    return textwrap.wrap(text, WRAP_WIDTH, initial_indent="# ", subsequent_indent="#   ", break_long_words=False)


def draft_mapping(tables: dict[str, list[str]]) -> Iterator[str]:
    yield DRAFT_HEADER
    stays = max(tables, key=lambda name: len(infer_columns(STAY_KEYS, tables[name])))
    stay_columns = infer_columns(STAY_KEYS, tables[stays])
    yield from format_comment("One row per stay. Columns: " + ", ".join(map(format_toml_value, tables[stays])))
    yield from ("[stays]", f"table = {format_toml_value(stays)}")
    for key in STAY_KEYS:
        yield format_key_value(key, stay_columns[key]) if key in stay_columns else f'# {key} = ""'
    yield from ("# Columns that are available at admission and can therefore be inputs.", "# inputs = []")
    for name, column_names in tables.items():
        if name != stays:
            yield from ("", *draft_events(name, column_names, stay_columns))
    yield from ("", "# Diagnoses are labels, never inputs.", "# [diagnoses]")
    yield from (f'# {key} = ""' for key in ("table", "stay_id", "code", "icd_version"))


def draft_events(name: str, column_names: list[str], stay_columns: dict[str, str]) -> Iterator[str]:
    shared_ids = {key: stay_columns[key] for key in ("stay_id", "patient_id") if stay_columns.get(key) in column_names}
    id_columns = shared_ids or infer_columns(("stay_id", "patient_id"), column_names) or {"stay_id": ""}
    join_key, join_column = next(iter(id_columns.items()))
    other_columns = [column for column in column_names if column not in (*shared_ids.values(), join_column)]
    inferred = infer_columns(EVENT_KEYS, other_columns)
    if "time" not in inferred:
        inferred["time"] = inferred.pop("available_at", "")
    is_long = "name" in inferred and "value" in inferred
    keys = ("time", "available_at", *(("name", "value", "unit") if is_long else ()))
    yield from format_comment(
        f"Columns of {format_toml_value(name)}: " + ", ".join(map(format_toml_value, column_names))
    )
    yield f"# [events.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else format_toml_value(name)}]"
    yield f"# {format_key_value(join_key, join_column)}"
    yield '# source = "lab"' if "lab" in name.lower() else '# source = "chart"'
    yield from (f"# {format_key_value(key, inferred[key])}" for key in keys if key in inferred)
    if not is_long:
        used_columns = [inferred.get(key) for key in keys]
        columns = [column for column in other_columns if column not in used_columns]
        columns = [column for column in columns if not column.lower().endswith("_id")]
        yield f"# columns = [{', '.join(map(format_toml_value, columns))}]"

"""Discovery of a table's files, parsing of Hive partition paths, and decoding of a file to a UTF-8 stream."""

import csv
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import pyarrow as pa
import pyarrow.dataset
from isal import isal_zlib
lazy from python_calamine import CalamineError, CalamineWorkbook

from efficare.utils.errors import InputError, require

# Fallback codecs. fsspec takes precedence, since it reads gzip with the faster isal.
ARROW_COMPRESSIONS = {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".br": "brotli"}
COMPRESSION_SUFFIXES = (*(f".{suffix}" for suffix in fsspec.utils.compressions), *ARROW_COMPRESSIONS)
TEXT_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (
    *(".parquet", ".zip", *WORKBOOK_SUFFIXES),
    *(suffix + compression for suffix in TEXT_SUFFIXES for compression in ("", *COMPRESSION_SUFFIXES)),
)
# Download, checksum and file manager artifacts that are ignored among the parts of a table.
IGNORED_FILE_PATTERNS = (
    *("index.htm*", "readme*", "license*", "sha256*", "*.crc", "*.md5", "*.sha256"),
    *("thumbs.db", "desktop.ini", "~$*"),
)
DECOMPRESSION_ERRORS: tuple = (EOFError, OSError, isal_zlib.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSION_SUFFIXES


def open_decompressed(path: Path, raw_file: IO[bytes]) -> Any:
    """Return a stream of the decompressed content of an open file."""
    if not is_compressed(path):
        return raw_file
    if path.suffix.lower() == ".zip":
        # fsspec would read the first member and silently skip the rest.
        archive = zipfile.ZipFile(raw_file)
        members = [name for name in archive.namelist() if not name.endswith("/") and is_visible(Path(name))]
        require(len(members) == 1, f"{path} contains {len(members)} files, expected 1; unpack it")
        return archive.open(members[0])
    if compression := fsspec.utils.infer_compression(path.name):
        return fsspec.compression.compr[compression](raw_file, mode="rb")
    return pa.CompressedInputStream(pa.PythonFile(raw_file, "r"), ARROW_COMPRESSIONS[path.suffix.lower()])


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


@lru_cache(4)  # a table is opened for its header, its size and its rows
def convert_to_csv(path: Path, content: bytes) -> bytes:
    """Convert a workbook to CSV in memory, so that the CSV reader's rules apply. Line N is sheet row N."""
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
        sheets = [sheet for sheet in sheets if sheet.height]
        require(len(sheets) < 2, f"{path} has {len(sheets)} sheets with data; save each table as a separate file")
        rows = sheets[0].to_python(skip_empty_area=False) if sheets else []
    except CalamineError:
        raise InputError(f"{path} cannot be read as a workbook; remove its password, or save it again") from None
    output = io.StringIO()
    csv.writer(output).writerows(map(format_cell, row) for row in rows)
    return output.getvalue().encode()


def format_cell(cell: object) -> object:
    """Restore integers, which workbooks store as floats, and midnight timestamps, which are read as dates."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return f"{cell} 00:00:00" if type(cell) is date else cell


def is_utf_8(encoding: str) -> bool:
    return encoding.lower().replace("-", "") in ("utf8", "utf8sig")


@contextmanager
def open_as_utf_8(path: Path, encoding: str) -> Iterator[tuple[Any, io.BufferedReader]]:
    """Yield a decompressed UTF-8 stream of a text file, and the underlying file object."""
    with path.open("rb") as raw_file:
        if is_workbook(path):
            yield io.BytesIO(convert_to_csv(path, raw_file.read())), raw_file
            return
        try:
            stream = open_decompressed(path, raw_file)
            if not is_utf_8(encoding):
                stream = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
            yield stream, raw_file
        except DECOMPRESSION_ERRORS as error:
            if not is_compressed(path) or getattr(error, "errno", None):  # an OS error, not a corrupt file
                raise
            raise InputError(f"{path} is truncated or damaged; download or copy it again") from None
        except UnicodeError:
            raise InputError(f"{path} is not {encoding}; correct --encoding") from None


def is_parquet(path: Path) -> bool:
    """Check the suffix or the magic bytes, since Hive and Trino write parts without a suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"


def is_visible(relative: Path) -> bool:
    """Return whether no path component is hidden or a marker such as _SUCCESS."""
    return not any(component[0] in "._" for component in relative.parts)


def has_extracted_copy(path: Path) -> bool:
    """Return whether `path` is an archive or a workbook with an extracted copy in the same directory."""
    if is_workbook(path):
        return any(path.with_suffix(suffix).exists() for suffix in TABLE_SUFFIXES if suffix not in WORKBOOK_SUFFIXES)
    return is_compressed(path) and path.with_suffix("").exists()


def find_table(directory: Path, name: str) -> Path | None:
    """Return the path of a table, matched case-insensitively. An extracted copy takes precedence over its archive.

    `name` may include subdirectories and the file suffix.
    """
    directory = directory.joinpath(*Path(name).parts[:-1])
    name = Path(name).name
    candidate_names = {name.lower() + suffix for suffix in ("", *TABLE_SUFFIXES)}
    entries = directory.iterdir() if directory.is_dir() else ()
    candidates = [path for path in entries if path.name.lower() in candidate_names and (path.suffix or path.is_dir())]
    candidates = sorted(path for path in candidates if not has_extracted_copy(path))
    if len(candidates) > 1:
        candidates = [path for path in candidates if path.name.lower() != f"{name.lower()}.zip"]
    file_names = ", ".join(path.name for path in candidates)
    require(len(candidates) < 2, f"{directory} contains {name} twice ({file_names}); keep one")
    return candidates[0] if candidates else None


def get_table_name(path: Path) -> str | None:
    """Return the file name without its format suffixes, or None if it has no table suffix."""
    suffixes = [suffix for suffix in TABLE_SUFFIXES if path.name.lower().endswith(suffix)]
    return path.name[: -max(map(len, suffixes))] if suffixes else None


def list_parts(directory: Path) -> list[Path]:
    """Return the part files of a table. Raise for an unsupported file that may contain rows, instead of skipping it."""
    parts = []
    for path in sorted(directory.rglob("*")):
        name = Path(path.name.lower())
        is_ignored = any(map(name.match, IGNORED_FILE_PATTERNS)) or not is_visible(path.relative_to(directory))
        if is_ignored or not path.is_file() or not (name.suffix or path.stat().st_size):
            continue
        suffix = name.with_suffix("").suffix if is_compressed(name) else name.suffix
        is_table = suffix in ("", *TEXT_SUFFIXES) or is_workbook(path) or is_parquet(path)
        require(is_table, f"{path} is neither CSV, Parquet nor a workbook; move it out of {directory}")
        require(not has_extracted_copy(path), f"{path} exists both zipped and unzipped, or as a workbook; keep one")
        parts.append(path)
    require(parts, f"{directory} contains no CSV or Parquet file")
    return parts


def parse_partition_values(part: Path, table_path: Path) -> dict[str, str | None]:
    """Return the Hive partition values of a path such as events/source=lab/part-0.parquet."""
    relative = part.relative_to(table_path)
    names = [component.partition("=")[0] for component in relative.parts[:-1] if "=" in component]
    partitioning = pyarrow.dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    return pyarrow.dataset.get_partition_keys(partitioning.parse(relative.as_posix()))


def iter_text_files(path: Path, suffix: str | tuple[str, ...] = ".txt") -> Iterator[tuple[str, bytes]]:
    """Yield the base name and content of each file with `suffix` in a directory, ZIP file or gzipped tar file."""

    def is_selected(name: str) -> bool:  # excludes the hidden `._*` files that macOS adds to archives
        return name.endswith(suffix) and not PurePosixPath(name).name.startswith(".")

    try:
        if path.is_dir():
            yield from ((file.name, file.read_bytes()) for file in sorted(path.rglob("*")) if is_selected(file.name))
        elif path.suffix == ".zip":
            with path.open("rb") as raw_file, zipfile.ZipFile(raw_file) as zip_archive:
                for name in filter(is_selected, zip_archive.namelist()):
                    yield PurePosixPath(name).name, zip_archive.read(name)
        else:
            with path.open("rb") as raw_file, tarfile.open(fileobj=raw_file, mode="r:gz") as archive:
                for member in archive:
                    if member.isfile() and is_selected(member.name) and (file := archive.extractfile(member)):
                        yield PurePosixPath(member.name).name, file.read()
    except tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError:
        raise InputError(f"{path} is truncated or is not an archive; download it again") from None

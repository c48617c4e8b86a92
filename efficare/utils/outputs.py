"""Atomic writes of files and directories. Directories that contain unrecognized files are never replaced."""

import glob
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from efficare.utils.errors import InputError, require
from efficare.utils.locations import is_url, remove_directory, require_access
from efficare.utils.schemas import SCHEMA_ERRORS, Schema, require_supported_version, serialize


def get_creation_mode(private: bool) -> int:
    """Return the mode of a new directory; files omit the execute bits. Outputs with patient data are private."""
    return 0o770 if private else 0o777


def get_permission_bits(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def inherit_permissions(path: Path, previous: Path, default_mode: int) -> None:
    """Copy the mode and group of `previous` to `path`, or apply `default_mode` if `previous` does not exist."""
    mode = default_mode
    if previous.exists():
        mode = get_permission_bits(previous)
        if previous.stat().st_gid != path.stat().st_gid:
            try:
                os.chown(path, -1, previous.stat().st_gid)
            except PermissionError:
                # The new file keeps a different group, which must not get the previous group's permissions.
                mode &= ~stat.S_IRWXG
    if mode != get_permission_bits(path):
        path.chmod(mode)


# Files that may be deleted with a directory: file manager metadata and temporary files of a killed command.
DELETABLE_FILE_PATTERNS = (".DS_Store", "Thumbs.db", f".{'[0-9a-f]' * 12}.*", ".*.efficare-lock")


@contextmanager
def write_file_atomically(
    path: Path, scratch_directory: Path | None = None, durable: bool = False, private: bool = True
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. With `durable`, fsync it to survive power loss."""
    if is_url(path):  # uploads are atomic
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory, path.name)
            path.fs.put_file(Path(directory, path.name), path.path)  # type: ignore[attr-defined]
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (scratch_directory or path.parent) / f".{uuid.uuid4().hex[:12]}.{path.name}"
    try:
        temporary.touch(get_creation_mode(private) & 0o666)
        default_mode = get_permission_bits(temporary)
        temporary.chmod(0o600)
        yield temporary
        if durable:
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
        inherit_permissions(temporary, path, default_mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Write JSON atomically. The file is not private, so use this only for metadata and metrics."""
    with write_file_atomically(path, private=False) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_parquet(path: Path, table: pa.Table) -> None:
    with write_file_atomically(path) as temporary:
        pq.write_table(table, temporary, write_page_checksum=True)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise if another command holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(get_sibling_path(path, "lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another command is writing {path}; wait for it, or choose another path") from None
    with lock:
        yield


def get_sibling_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.efficare-{suffix}")


@contextmanager
def write_directory_atomically(
    path: Path, check_replaceable: Callable[[Path], None], private: bool = True
) -> Iterator[Path]:
    """Yield an empty staging directory that replaces `path` on success."""
    path = path.resolve()
    staging = get_sibling_path(path, "new")
    previous = get_sibling_path(path, "old")
    with lock_path(path):
        restore_previous_directory(path)
        check_replaceable(path)
        remove_directory(staging)
        remove_directory(previous)
        try:
            staging.mkdir(get_creation_mode(private))
            default_mode = get_permission_bits(staging)
            inherit_permissions(staging, path, default_mode)
            yield staging
            check_replaceable(path)
            for entry in staging.rglob("*"):
                previous_entry = path / entry.relative_to(staging)
                inherit_permissions(entry, previous_entry, default_mode if entry.is_dir() else default_mode & 0o666)
            if path.exists():
                path.rename(previous)
            staging.rename(path)
        finally:
            restore_previous_directory(path)
            remove_directory(staging)
            remove_directory(previous)


def restore_previous_directory(path: Path) -> None:
    """Roll back an interrupted directory swap. The caller must hold the lock."""
    if is_mid_swap(path):
        get_sibling_path(path, "old").rename(path)


def is_mid_swap(path: Path) -> bool:
    return not is_url(path) and get_sibling_path(path, "old").exists() and not path.exists()


def recover_interrupted_swap(path: Path) -> None:
    """Restore the previous directory if a writer was killed between its two renames, or wait for a live writer."""
    while is_mid_swap(path):
        with suppress(Timeout), FileLock(get_sibling_path(path, "lock")).acquire(timeout=0.05):
            restore_previous_directory(path)


def find_unexpected_files(directory: Path, expected_files: Iterable[str]) -> Iterator[str]:
    """Yield the relative paths under `directory`, at any depth, that match none of `expected_files` (globs)."""
    patterns = [pattern.split("/") for pattern in expected_files]
    for entry in sorted(directory.rglob("*")):
        parts = entry.relative_to(directory).parts
        is_directory = entry.is_dir() and not entry.is_symlink()
        depths = [len(pattern) for pattern in patterns if all(map(fnmatchcase, parts, pattern, strict=False))]
        is_expected = max(depths, default=0) > len(parts) if is_directory else len(parts) in depths
        if not is_expected and not any(fnmatchcase(entry.name, pattern) for pattern in DELETABLE_FILE_PATTERNS):
            yield "/".join(parts)


@contextmanager
def write_remote_directory(path: Path) -> Iterator[Path]:
    """Write in place, since object stores cannot swap directories. The metadata file, written last, commits it."""
    require_access(path)
    require(not path.exists(), f"{path} is not empty, and a URL is never replaced; choose a new one")
    try:
        yield path
    except BaseException:
        remove_directory(path)
        raise


@dataclass(frozen=True)
class DirectoryFormat:
    """A directory that is written atomically and described by a versioned JSON metadata file."""

    name: str
    version: int
    metadata_file: str
    file_patterns: tuple[str, ...]
    """Glob patterns of the other files. Exact names under the metadata key "files" take precedence."""
    command: str
    private: bool = True

    def read_metadata(self, path: Path) -> dict[str, Any]:
        recover_interrupted_swap(path.resolve())
        file = path / self.metadata_file
        if not file.is_file():
            require_access(path)
            raise InputError(f"{path} contains no {self.name}; create one with `{self.command}`")
        try:
            metadata = json.loads(file.read_text(encoding="utf-8"))
            name = metadata["format"]
            version = int(metadata["format_version"])
        except ValueError, KeyError, TypeError:
            name = None
            version = 0
        require(name == f"efficare {self.name}", f"{file} is damaged or is not a valid {self.name} metadata file")
        require_supported_version(file, version, self.version)
        return metadata

    def load_metadata[T](self, path: Path, schema: type[T], upgrade: Callable[[dict], dict] = dict) -> T:
        """Read the metadata, apply `upgrade` to its raw JSON, and validate the result against `schema`."""
        try:
            return msgspec.convert(upgrade(self.read_metadata(path)), schema)
        except SCHEMA_ERRORS as error:
            cause = str(error).splitlines()[0]
            hint = f"copy it again, or recreate it with `{self.command}`"
            raise InputError(f"{path / self.metadata_file} is damaged ({cause}); {hint}") from None

    def write_metadata(self, directory: Path, content: Schema | dict[str, Any]) -> None:
        header = {"format": f"efficare {self.name}", "format_version": self.version}
        write_json(directory / self.metadata_file, header | serialize(content))

    def write_atomically(self, path: Path) -> AbstractContextManager[Path]:
        """Return a context manager for an empty staging directory that replaces `path` on success."""
        if is_url(path):
            return write_remote_directory(path)
        return write_directory_atomically(path, self.check_replaceable, self.private)

    def check_replaceable(self, path: Path) -> None:
        """Raise InputError unless `path` is absent, or a directory with only the files that `command` writes."""
        expected_files = []
        if (path / self.metadata_file).exists():
            listed_files = self.read_metadata(path).get("files")
            patterns = self.file_patterns if listed_files is None else map(glob.escape, listed_files)
            expected_files = [self.metadata_file, *patterns]
        hint = "move it, or choose another directory"
        require(path.is_dir() or not path.exists(), f"{path} is a file; {hint}")
        if unexpected := next(find_unexpected_files(path, expected_files), None):
            raise InputError(f"{path} contains {unexpected}, which `{self.command}` did not create; {hint}")

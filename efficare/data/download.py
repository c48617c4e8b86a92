"""Download of open data sets. A file is kept only if it matches its listed checksum."""

import hashlib
import http.client
import json
import re
import shutil
import tarfile
import urllib.request
from importlib.resources import files
from pathlib import Path
from typing import Any

from efficare.data.config import DownloadConfig
from efficare.io.sources import iter_text_files
from efficare.utils.console import log_info, track_progress
from efficare.utils.errors import InputError, require
from efficare.utils.outputs import get_sibling_path, write_file_atomically
from efficare.utils.workers import map_with_progress

TIMEOUT_SECONDS = 60
CONNECTION_COUNT = 8
MAX_ATTEMPTS_PER_FILE = 3


def load_download_catalog() -> dict[str, Any]:
    return json.loads((files("efficare") / "resources/downloads.json").read_text("utf-8"))


def download_dataset(config: DownloadConfig) -> None:
    source = load_download_catalog()[config.name]
    output_directory = config.out or Path("data", config.name)
    log_info(f"{source['title']}\nLicence: {source['licence']}\nCite: {source['cite']}")
    for name, expected_checksum in source["files"].items():
        path = output_directory / name
        published_checksum = source.get("published_archives", {}).get(name)
        if path.exists():
            is_valid = is_intact(path, expected_checksum, published_checksum)
            require(is_valid, f"{path} is not the published file; move it, or choose another --out")
            continue
        remote = source.get("paths", {}).get(name, name)
        url = f"{config.mirror.rstrip('/')}/{name}" if config.mirror else f"{source['url']}/{remote}"
        parts_directory = get_sibling_path(path, "parts")
        with write_file_atomically(path, private=False) as temporary:
            hint = "try again, or try a --mirror"
            if name in source.get("packed_from", {}) and not config.mirror:
                fetch_and_pack(source["url"], source["packed_from"][name], temporary, parts_directory)
                hint = f"try again, or delete {parts_directory} to download every file again"
            else:
                fetch_file(url, temporary)
            is_valid = is_intact(temporary, expected_checksum, published_checksum)
            require(is_valid, f"{url} has the wrong checksum; {hint}")
        shutil.rmtree(parts_directory, ignore_errors=True)
        log_info(f"Downloaded {path}")
    log_info(f"{output_directory} is complete. Use it with: efficare build {source['flag']} {output_directory}")


def fetch_file(url: str, path: Path, show_progress: bool = True) -> None:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0)) or None
            with track_progress(url.rsplit("/", 1)[-1], size, show_progress) as advance:
                while chunk := response.read(1 << 18):
                    file.write(chunk)
                    advance(file.tell())
            if size and file.tell() < size:  # `read` with a size does not raise if the connection closes early
                raise http.client.IncompleteRead(b"", size - file.tell())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"{url} could not be downloaded ({error}); run the command again to continue") from None


def fetch_and_pack(url: str, directories: list[str], archive: Path, parts_directory: Path) -> None:
    """Download individual files and pack them into `archive`. They are cached in `parts_directory` for resuming."""
    names = []
    for directory in directories:
        (parts_directory / directory).mkdir(parents=True, exist_ok=True)
        fetch_file(f"{url}/{directory}/", parts_directory / "index.html")
        file_names = re.findall(r'href="(\w+\.psv)"', (parts_directory / "index.html").read_text("latin-1"))
        names += [f"{directory}/{name}" for name in sorted(set(file_names))]

    def fetch_part(name: str) -> None:
        for attempts_left in reversed(range(MAX_ATTEMPTS_PER_FILE)):
            try:
                if not (parts_directory / name).exists():
                    with write_file_atomically(parts_directory / name, private=False) as temporary:
                        fetch_file(f"{url}/{name}", temporary, show_progress=False)
                        # Without a Content-Length header, truncation is detectable only in the last line.
                        require(is_complete_table(temporary), f"{url}/{name} is truncated; run the command again")
            except InputError:
                if not attempts_left:
                    raise

    list(map_with_progress(f"Downloading {len(names):,} files", fetch_part, names, CONNECTION_COUNT, CONNECTION_COUNT))
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar_file:
        for name in names:
            tar_file.add(parts_directory / name, name)


def is_complete_table(path: Path) -> bool:
    """Return whether the last line of a .psv file has as many fields as the header, and a nonempty last field."""
    header, *rows = path.read_bytes().split() or [b""]
    return bool(rows) and rows[-1].count(b"|") == header.count(b"|") and not rows[-1].endswith(b"|")


def is_intact(path: Path, expected_checksum: str, published_checksum: str | None) -> bool:
    is_published_archive = published_checksum is not None and compute_sha256(path) == published_checksum
    return is_published_archive or compute_checksum(path) == expected_checksum


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file. For an archive, hash its members, so the result is independent of packing."""
    if not path.name.endswith(".tar.gz"):
        return compute_sha256(path)
    members = iter_text_files(path, (".txt", ".psv"))
    try:
        lines = sorted(f"{name} {hashlib.sha256(content).hexdigest()}" for name, content in members)
    except InputError:
        return "damaged"
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

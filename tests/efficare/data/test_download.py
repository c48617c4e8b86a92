import hashlib
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from efficare.data import download
from tests.support.commands import get_error_message, read_directory, run_command


@contextmanager
def serve_directory(directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ["physionet-2012", "physionet-2019", "benchmark-splits"])
def test_open_datasets_match_checksums(open_data, tmp_path, capsys, name):
    with serve_directory(open_data / "data" / name) as url:
        run_command("download", name, "--out", tmp_path, "--mirror", url)
    assert "Licence: " in capsys.readouterr().out
    assert len(read_directory(tmp_path)) == len(download.load_download_catalog()[name]["files"])
    assert read_directory(tmp_path).items() <= read_directory(open_data / "data" / name).items()


def test_corrupt_or_missing_file_is_discarded_and_download_resumes(tmp_path, monkeypatch):
    server_directory = tmp_path / "served"
    output_directory = tmp_path / "out"
    files = {"first.csv": b"1", "second.csv": b"2"}
    entry = download.load_download_catalog()["mimic-iii-demo"]
    entry["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(download, "load_download_catalog", lambda: {"mimic-iii-demo": entry})
    server_directory.mkdir()
    (server_directory / "first.csv").write_bytes(b"1")
    with serve_directory(server_directory) as url:
        command = ["download", "mimic-iii-demo", "--out", output_directory, "--mirror", url]
        assert "second.csv could not be downloaded" in get_error_message(*command)
        (server_directory / "first.csv").rename(server_directory / "second.csv")
        assert "wrong checksum" in get_error_message(*command)
        assert [path.name for path in output_directory.iterdir()] == ["first.csv"]
        (server_directory / "second.csv").write_bytes(b"2")
        run_command(*command)
        assert {path.name: content for path, content in read_directory(output_directory).items()} == files
        (output_directory / "first.csv").write_bytes(b"edited")
        assert "is not the published file" in get_error_message(*command)


def test_published_archive_checksum_is_accepted(tmp_path, monkeypatch):
    entry = download.load_download_catalog()["physionet-2012"]
    assert entry["published_archives"]["set-a.tar.gz"].startswith("8cb250f179cd0952")
    (tmp_path / "set-a.tar.gz").write_bytes(b"packed by the publisher")
    entry["files"] = {"set-a.tar.gz": entry["files"]["set-a.tar.gz"]}
    entry["published_archives"] = {"set-a.tar.gz": download.compute_sha256(tmp_path / "set-a.tar.gz")}
    monkeypatch.setattr(download, "load_download_catalog", lambda: {"physionet-2012": entry})
    with serve_directory(tmp_path) as url:
        run_command("download", "physionet-2012", "--out", tmp_path / "out", "--mirror", url)
    assert (tmp_path / "out/set-a.tar.gz").read_bytes() == b"packed by the publisher"


def create_psv_files(tmp_path):
    """Write one file in each source directory of physionet-2019, and return a catalog entry with their checksum."""
    entry = download.load_download_catalog()["physionet-2019"]
    for index, directory in enumerate(entry["packed_from"]["training.tar.gz"]):
        (tmp_path / "served" / directory).mkdir(parents=True)
        (tmp_path / "served" / directory / f"p{index}.psv").write_text(f"HR\n{index}00\n")
    expected = shutil.make_archive(tmp_path / "expected", "gztar", tmp_path / "served")
    return entry | {"files": {"training.tar.gz": download.compute_checksum(Path(expected))}}


def test_individual_files_are_packed_into_archive(tmp_path, monkeypatch):
    entry = create_psv_files(tmp_path)
    with serve_directory(tmp_path / "served") as url:
        monkeypatch.setattr(download, "load_download_catalog", lambda: {"physionet-2019": entry | {"url": url}})
        run_command("download", "physionet-2019", "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["training.tar.gz"]


def test_truncated_response_is_retried_and_completed_files_are_reused(tmp_path, monkeypatch):
    entry = create_psv_files(tmp_path)
    requests = []

    def send_truncated(handler, source, output):
        requests.append(Path(handler.path).name)
        is_truncated = requests[-1] == "p1.psv" and requests.count("p1.psv") <= download.MAX_ATTEMPTS_PER_FILE + 1
        output.write(source.read()[: -2 if is_truncated else None])

    monkeypatch.setattr(SimpleHTTPRequestHandler, "copyfile", send_truncated)
    with serve_directory(tmp_path / "served") as url:
        monkeypatch.setattr(download, "load_download_catalog", lambda: {"physionet-2019": entry | {"url": url}})
        command = ["download", "physionet-2019", "--out", tmp_path / "out"]
        assert "p1.psv could not be downloaded" in get_error_message(*command)
        run_command(*command)
    assert requests.count("p0.psv") == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["training.tar.gz"]

import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import REPOSITORY, build_environment

*SYNTHETIC_NOTEBOOKS, REAL_DATA_NOTEBOOK = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("PATH", build_environment()["PATH"])

    def run(path):
        """Execute the notebook and return the outputs of its last cell."""
        return (
            NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": tmp_path}})
            .execute()
            .cells[-1]
            .outputs
        )

    return run


def test_synthetic_data_notebooks_run_in_order(run_notebook):
    assert len(SYNTHETIC_NOTEBOOKS) == 3
    for path in SYNTHETIC_NOTEBOOKS:
        assert run_notebook(path)


def test_real_data_notebook_runs(run_notebook, open_data, tmp_path):
    """The data is copied beforehand, so `download` only verifies it."""
    shutil.copytree(open_data / "data/physionet-2012", tmp_path / "data/physionet-2012")
    assert "Lactate" in run_notebook(REAL_DATA_NOTEBOOK)[-1].data["text/plain"]

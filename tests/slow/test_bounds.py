import sys

import pytest

from tests.support.commands import run_subprocess
from tests.support.processes import REPOSITORY


@pytest.mark.timeout(600)
def test_kernels_pass_numba_bounds_checks(tmp_path):
    """Run the kernel property tests and the corrupt-file tests with Numba bounds checking enabled."""
    test_paths = ["tests/efficare/data", "tests/efficare/models/test_backends.py", "tests/efficare/test_stored_data.py"]
    keyword_filter = "not triton and not resumes and not benchmark"
    variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert " passed" in run_subprocess(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *test_paths,
        "-k",
        keyword_filter,
        cwd=REPOSITORY,
        timeout=580,
        **variables,
    )

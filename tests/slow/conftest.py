import os
import shutil

import pytest


@pytest.fixture(scope="session")
def require_programs():
    def require_programs(*programs, root=False):
        if missing := [program for program in programs if not shutil.which(program)]:
            pytest.skip(f"{', '.join(missing)} is not installed")
        if root and os.geteuid():
            pytest.skip("requires root")

    return require_programs

import sys

import pytest

from tests.support.commands import run_subprocess

CALLEE = """
from efficare.utils.jit import jit

@jit()
def scale(value):
    return {factor} * value
"""
CALLER = """
from efficare.utils.jit import jit
from kernels.callee import scale
from kernels.constants import OFFSET

@jit()
def transform(value):
    return scale(value) + OFFSET
"""
PROGRAM = "from kernels.caller import transform; print(transform(10), sum(transform.stats.cache_hits.values()))"


@pytest.mark.slow
def test_cache_is_invalidated_by_changed_callee_or_constant(tmp_path):
    package = tmp_path / "kernels"
    package.mkdir()
    (package / "caller.py").write_text(CALLER)

    def run_kernel(factor, offset):
        (package / "callee.py").write_text(CALLEE.format(factor=factor))
        (package / "constants.py").write_text(f"OFFSET = {offset}")
        return tuple(map(int, run_subprocess(sys.executable, "-B", "-c", PROGRAM, cwd=tmp_path).split()))

    assert [run_kernel(2, 1), run_kernel(2, 1), run_kernel(3, 1), run_kernel(3, 5)] == [
        (21, 0),
        (21, 1),
        (31, 0),
        (35, 0),
    ]

"""`python -m benchmarks.planted`: checks that the default model learns synthetic signals in several charting patterns.

Each signal has a separate task. The data also has 150 frequent numeric items and 20 text items, all uninformative.
"""

import tempfile
from pathlib import Path

from tests.support.planted_signals import compute_signal_aurocs

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(compute_signal_aurocs(Path(directory)).round(3))

"""`python -m benchmarks.noise`: writes PhysioNet 2012 with 10,000 additional uninformative items."""

import shutil
from pathlib import Path

import numpy as np
import tyro

from efficare.adapters.physionet2012 import find_record_sets
from efficare.io.sources import iter_text_files

ITEM_COUNT = 10_000
EVENTS_PER_STAY = 120


def main(input: Path, out: Path) -> None:
    """Add noise items, half of them text. Frequencies follow Zipf's law, so some are as common as real items."""
    rng = np.random.default_rng(0)
    weights = 1 / (np.arange(ITEM_COUNT) + 50)
    for letter, records in find_record_sets(input).items():
        (out / f"set-{letter}").mkdir(parents=True)
        shutil.copy(input / f"Outcomes-{letter}.txt", out)
        for name, content in iter_text_files(records):
            items = rng.choice(ITEM_COUNT, EVENTS_PER_STAY, p=weights / weights.sum())
            rows = zip(rng.integers(48 * 60, size=len(items)), items, rng.normal(size=len(items)), strict=True)
            noise = [
                f"{time // 60:02}:{time % 60:02},Noise{item},{'yes' if item % 2 else f'{value:.2f}'}\n"
                for time, item, value in rows
            ]
            (out / f"set-{letter}" / name).write_bytes(content + "".join(noise).encode())


if __name__ == "__main__":
    tyro.cli(main)

"""`python -m benchmarks.removal`: compares mortality risk after removing top-attributed events and random events."""

from pathlib import Path

import tyro

from tests.support.event_removal import REMOVED_FRACTION, compute_removal_risks


def main(model: str, dataset: Path, stays: int = 200) -> None:
    original_risk, top_risk, random_risk = compute_removal_risks(model, dataset, stays)
    print(f"Mean predicted risk with all events: {original_risk:.1%}")
    print(f"Without {REMOVED_FRACTION:.0%} of events: top-attributed {top_risk:.1%}, random {random_risk:.1%}")


if __name__ == "__main__":
    tyro.cli(main)

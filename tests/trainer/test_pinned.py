"""Regression values for seeded runs. A refactor must not change them."""

import pytest

from tests.support.commands import read_history, run_predict

# The loss and validation score of each of two epochs, followed by the means of three prediction columns.
PINNED = {
    "default": [5.194502, 1.487658, 5.106739, 1.319574, 0.0755684, 52.37456, 0.08200517],
    "paper": [16.61895, 0.5820752, 13.98298, 0.519151, 0.07582105, 6.151809, 0.2529181],
}


def test_seeded_run_matches_pinned_values(train, small, preset, tmp_path):
    run = train(small, "--preset", preset, "--batch-size", 16, "--threads", 1, "--device", "cpu")
    rows = run_predict(run / "model", small, tmp_path / "rows.parquet")
    actual = [record[name] for record in read_history(run) for name in ("loss", "val/score")]
    actual += rows[["mortality", "remaining_hours", "Shock"]].mean().tolist()
    assert actual == pytest.approx(PINNED[preset], rel=1e-4)

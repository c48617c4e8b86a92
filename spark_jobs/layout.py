"""Assign each stay to a split, a row group and a file.

Row groups depend only on the stays, so training is independent of how the input was partitioned or compressed. The
file count depends on the input size, so that one task can sort one file in memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from efficare.adapters.base import STAY_DEFAULTS, EventSource
from efficare.data.dataset import SPLITS
from efficare.data.events import MAX_STAY_HOURS
from efficare.data.rules import EventRules
from spark_jobs.splits import hash_ids

STAYS_PER_ROW_GROUP = 16
INPUT_ROWS_PER_SHARD = 4_000_000


@dataclass
class Layout:
    """The build state shared by all Spark tasks. Arrays have one entry per stay, in dataset order."""

    directory: Path
    rules: EventRules
    seed: int
    files: list[str]
    """The event file of each shard."""
    stay_by_input_index: np.ndarray
    """The dataset's `stay` for each index in the adapter's order, or -1 for a stay outside the cohort."""
    admitted: np.ndarray
    hours: np.ndarray
    needs_qualifying_event: np.ndarray
    patient: np.ndarray
    row_group_id: np.ndarray
    shard: np.ndarray
    sources: Sequence[EventSource] = ()

    @property
    def scratch_directory(self) -> Path:
        return self.directory / "scratch"

    def is_training_shard(self, shard: int) -> bool:
        return "split=train" in self.files[shard]


def arrange_stays(stays: pd.DataFrame, split: pd.Series, input_row_count: int) -> tuple[pd.DataFrame, list[str]]:
    """Return the cohort's stays in dataset order, indexed by adapter order, and the file of each shard."""
    defaults = {name: default for name, default in STAY_DEFAULTS.items() if name not in stays}
    stays = stays.assign(**defaults, split=split)
    stays = stays[~stays.excluded & stays.split.notna()]
    parts: list[pd.DataFrame] = []
    files: list[str] = []
    group_offset = 0
    for name in SPLITS:
        part = stays[stays.split == name]
        group_count = math.ceil(len(part) / STAYS_PER_ROW_GROUP)
        part_row_count = input_row_count * len(part) / max(1, len(stays))
        shard_count = min(group_count, max(1, math.ceil(part_row_count / INPUT_ROWS_PER_SHARD)))
        group = (hash_ids(part.patient_id, "row group") % np.uint64(max(1, group_count))).astype(np.int64)
        shard_index = group * shard_count // max(1, group_count)
        part = part.assign(row_group_id=group_offset + group, shard=len(files) + shard_index)
        parts.append(part.sort_values(["row_group_id", "patient_id", "stay_id"]))
        files += [f"events/split={name}/part-{shard:05d}.parquet" for shard in range(shard_count)]
        group_offset += group_count
    stays = pd.concat(parts)
    return stays.assign(stay=np.arange(len(stays), dtype=np.int32), file=np.array(files)[stays.shard]), files


def build_layout(
    stays: pd.DataFrame, split: pd.Series, input_row_count: int, directory: Path, rules: EventRules, seed: int
) -> tuple[pd.DataFrame, Layout]:
    """Return the stays as `arrange_stays` orders them, and their layout, which has no event sources."""
    stay_by_input_index = np.full(len(stays), -1, np.int32)
    stays, files = arrange_stays(stays, split, input_row_count)
    stay_by_input_index[stays.index] = stays.stay
    return stays, Layout(
        directory=directory,
        rules=rules,
        seed=seed,
        files=files,
        stay_by_input_index=stay_by_input_index,
        admitted=stays.admitted_at.to_numpy("datetime64[us]").view(np.int64),
        hours=stays.hours.fillna(MAX_STAY_HOURS).to_numpy(float),
        needs_qualifying_event=stays.first_event_hour.isna().to_numpy(),
        patient=pd.factorize(stays.patient_id)[0].astype(np.int32),
        row_group_id=stays.row_group_id.to_numpy(),
        shard=stays.shard.to_numpy(np.uint16),
    )

"""The columns of the stays table that batching and labelling need, as NumPy arrays."""

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.benchmark import PHENOTYPE_COUNT
from efficare.data.events import EPSILON_HOURS, MAX_STAY_HOURS
from efficare.utils.errors import require


@dataclass(frozen=True)
class Stays:
    stay: np.ndarray
    row_group_id: np.ndarray
    events: np.ndarray
    hours: np.ndarray
    ended: np.ndarray
    """Whether `hours` is the full length of stay. If false, the stay is right-censored."""
    age: np.ndarray
    female: np.ndarray
    """1, 0, or NaN if unknown. `mortality` has the same encoding."""
    mortality: np.ndarray
    death_hour: np.ndarray
    survival_days: np.ndarray
    hospital_days: np.ndarray
    phenotypes: np.ndarray
    """Shape: stays × 25."""
    mortality_sample: np.ndarray
    phenotype_sample: np.ndarray
    first_sample_hour: np.ndarray
    last_decompensation_hour: np.ndarray
    last_length_of_stay_hour: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table) -> Stays:
        lists = table["phenotypes"].combine_chunks()
        phenotypes = np.zeros((table.num_rows, PHENOTYPE_COUNT), np.float32)
        phenotypes[pc.list_parent_indices(lists).to_numpy(), lists.flatten().to_numpy()] = 1
        derived = {
            "phenotypes": phenotypes,
            "phenotype_sample": lists.is_valid().to_numpy(zero_copy_only=False),
            "female": pc.equal(table["sex"], "F").cast(pa.float64()).to_numpy(),
            "mortality": table["mortality"].cast(pa.float64()).to_numpy(),
        }
        stored = {field.name: table[field.name].to_numpy() for field in fields(cls) if field.name not in derived}
        stays = cls(**stored, **derived)
        is_valid = (stays.hours >= 0) & (stays.hours <= MAX_STAY_HOURS)
        last_sample = np.maximum(stays.last_decompensation_hour, stays.last_length_of_stay_hour)
        is_valid &= (stays.first_sample_hour >= 1) & (last_sample < stays.hours + 1) & (stays.events >= 0)
        require(is_valid.all(), "the stays table is damaged; build the dataset again")
        return stays

    def __len__(self) -> int:
        return len(self.stay)

    def take(self, rows: np.ndarray | slice) -> Stays:
        return Stays(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def bucket_counts(self) -> np.ndarray:
        """The number of hour buckets of each stay, including a final partial one."""
        return np.maximum(1, np.ceil(self.hours - EPSILON_HOURS)).astype(np.int64)

    @property
    def whole_hours(self) -> np.ndarray:
        return count_whole_hours(self.hours)


def count_whole_hours(hours: np.ndarray) -> np.ndarray:
    return (np.ceil(hours + EPSILON_HOURS) - 1).astype(np.int64)

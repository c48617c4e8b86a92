"""Injects target leaks into an export of a dataset."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.dataset_export import export_dataset

# Checks that an eICU export fails: without dates a patient's stays overlap, and some items use two scales.
ACCEPTED_EXPORT_CHECKS = ("overlapping-stays", "mixed-scales")
Leak = tuple[str, pd.DataFrame]


class LeakGenerator:
    """Generates each leak as a separate item. `stays` must have the columns `died`, `hours` and `death_hour`."""

    def __init__(self, stays: pd.DataFrame, seed: int) -> None:
        self.stays = stays
        self.died = stays.died.to_numpy()
        self.hours = stays.hours.to_numpy()
        self.rng = np.random.default_rng(seed)

    def sample_mask(self, probability: float) -> np.ndarray:
        return self.rng.random(len(self.stays)) < probability

    def sample_values(self, *values: object) -> np.ndarray:
        return self.rng.choice(np.array(values), len(self.stays))

    def sample_noise(self, std: float) -> np.ndarray:
        return self.rng.normal(0, std, len(self.stays))

    def make_events(self, value: object = None, hour: object = 0.0, mask: object = slice(None)) -> pd.DataFrame:
        return self.stays.assign(value=value, hour=hour)[mask]

    def iter_outcome_leaks(self) -> Iterator[Leak]:
        died = self.died
        first_day = self.rng.random(len(died)) * np.minimum(24, self.hours)
        disposition = np.where(died, "Expired", self.sample_values("Home", "Rehabilitation", "Hospice"))
        yield "text at admission", self.make_events(disposition)
        yield "text on the first day", self.make_events(disposition, first_day)
        yield (
            "text, a tenth wrong",
            self.make_events(np.where(died ^ self.sample_mask(0.1), "Dead", "Alive"), first_day),
        )
        yield "text for 30% of stays", self.make_events(disposition, mask=self.sample_mask(0.3))
        yield (
            "text, three for death",
            self.make_events(np.where(died, self.sample_values("Morgue", "Died", "Coroner"), "Ward")),
        )
        yield "text, twelve for the dead alone", self.make_events(self.sample_values(*"ABCDEFGHIJKL"), first_day, died)
        yield "number, 0 or 1", self.make_events(died * 1)
        yield (
            "number, a code among others",
            self.make_events(np.where(died, 4, self.sample_values(1, 2, 3, 6, 7)), first_day),
        )
        yield "number, days survived", self.make_events(np.exp(np.where(died, 1.5, 5) + self.sample_noise(0.8)).round())
        yield "number with noise", self.make_events((died + self.sample_noise(0.3)).round(2), first_day)
        yield (
            "number for half, 5% wrong",
            self.make_events((died ^ self.sample_mask(0.05)) * 1, mask=self.sample_mask(0.5)),
        )
        yield "presence for the dead", self.make_events(mask=died)
        yield "presence for a third of the dead", self.make_events(None, first_day, died & self.sample_mask(1 / 3))
        yield "presence for most survivors", self.make_events(None, first_day, ~died & self.sample_mask(0.8))
        yield "presence with a meaningless number", self.make_events(self.sample_noise(1).round(1), first_day, died)

    def iter_end_of_stay_leaks(self) -> Iterator[Leak]:
        hours = self.hours
        last_hours = hours - self.rng.random(len(hours)) * np.minimum(3, hours / 5)
        yield "text, a long stay", self.make_events(np.where(hours > np.median(hours), "Long", "Short"))
        yield "text at discharge", self.make_events(self.sample_values("Bed", "Chair"), hours)
        yield "number, the length of stay", self.make_events((hours / 24).round(1))
        yield (
            "number, a bill for the stay",
            self.make_events((hours * np.exp(self.sample_noise(0.2))).round(), np.minimum(1, hours)),
        )
        yield (
            "number in the last hours",
            self.make_events((80 + self.sample_noise(15)).round(), last_hours, self.sample_mask(0.3)),
        )
        yield "presence for long stays", self.make_events(mask=hours > np.quantile(hours, 0.8))
        yield "presence at discharge", self.make_events(None, hours, self.sample_mask(0.5))
        yield "presence in the last hours", self.make_events(None, last_hours, self.sample_mask(0.1))
        hourly = self.stays.loc[self.stays.index.repeat(hours.astype(int))]
        hourly = hourly.assign(hour=hourly.groupby(level=0).cumcount() + 1)
        yield "text, the hourly label", hourly.assign(value=np.where(hourly.death_hour - hourly.hour < 24, "Yes", "No"))
        yield "number, the hours left", hourly.assign(value=(hourly.hours - hourly.hour).round())


def export_with_leaks(dataset: Path, seed: int) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Return the export and its leak names. End-of-stay leaks are added only if some stay has a known end."""
    tables = export_dataset(dataset)
    dataset_stays = pd.read_parquet(dataset / "stays.parquet")
    stays = dataset_stays[["stay_id", "admitted_at", "hours", "death_hour"]].assign(died=dataset_stays.mortality == 1)
    generator = LeakGenerator(stays, seed)
    leaks = dict(
        [*generator.iter_outcome_leaks(), *(generator.iter_end_of_stay_leaks() if dataset_stays.ended.any() else ())]
    )
    leak_events = [
        pd.DataFrame({"stay_id": rows.stay_id, "source": "chart", "name": name, "item": name})
        .assign(time=(rows.admitted_at + pd.to_timedelta(rows.hour, "h")).dt.floor("s").to_numpy())
        .assign(value=rows.value.astype("string").to_numpy())
        for name, rows in leaks.items()
    ]
    death_hour = dataset_stays.death_hour.replace(np.inf, np.nan)
    tables["stays"]["died_at"] = (dataset_stays.admitted_at + pd.to_timedelta(death_hour, "h")).dt.round("s")
    return tables | {"events": pd.concat([tables["events"], *leak_events])}, list(leaks)

"""Split stays by patient, site, time or cross-validation fold. No method assigns a patient to two splits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.adapters.base import SourceData
from efficare.adapters.config import BY_SITE, BY_TIME, BuildConfig
from efficare.data.dataset import SPLITS
from efficare.data.events import hash_strings
from efficare.io.columns import NON_NULL_ID, NON_NULL_TEXT
from efficare.io.dialect import Dialect
from efficare.io.table import Table
from efficare.utils.errors import InputError, require

# The cumulative fractions at which the training and validation splits end.
SPLIT_BOUNDARIES = (0.7, 0.85)
TEST_FRACTION = 1 - SPLIT_BOUNDARIES[1]
VALIDATION_FRACTION_OF_NON_TEST = 1 - SPLIT_BOUNDARIES[0] / SPLIT_BOUNDARIES[1]
# With fewer non-test sites, holding out a whole site for validation would remove too much training data.
MIN_SITES_FOR_SITE_VALIDATION = 5


def hash_ids(ids: pd.Series | pd.Index, salt: str) -> np.ndarray:
    return hash_strings(pa.array([f"{salt} {identifier}" for identifier in ids.tolist()], pa.string())).view(np.uint64)


def hash_to_unit_interval(ids: pd.Series, salt: str) -> pd.Series:
    """Return a deterministic pseudorandom number between 0 and 1 for each id."""
    return pd.Series(hash_ids(ids, salt) / 2.0**64, ids.index)


def split_by_fraction(fraction: pd.Series) -> pd.Series:
    return pd.Series(np.array(SPLITS)[np.searchsorted(SPLIT_BOUNDARIES, fraction)], fraction.index)


def remove_patient_overlap(split: pd.Series, patients: pd.Series) -> pd.Series:
    """Keep only each patient's stays in the most held-out of their splits, so that the test split loses no stays."""
    rank = split.map({name: index for index, name in enumerate(SPLITS)})
    return split.where(rank == rank.groupby(patients).transform("max"))


def split_by_time(stays: pd.DataFrame) -> pd.Series:
    # Stays with the same admission time get the same rank, and therefore the same split.
    split = split_by_fraction(stays.admitted_at.rank(method="min", pct=True))
    has_dates = split.nunique() == len(SPLITS)
    require(has_dates, "the stays have too few distinct admission dates to be split by time; choose other --splits")
    return remove_patient_overlap(split, stays.patient_id)


def get_validated_sites(stays: pd.DataFrame, min_site_count: int) -> pd.Series:
    sites = stays.get("site", pd.Series(None, stays.index, object))
    hint = "add the column `site` to the stays or to the mapping"
    require(sites.notna().any(), f"the stays have no site to be split by; {hint}")
    require(sites.notna().all(), f"{sites.isna().sum():,} stays have no site to be split by; fill it in")
    site_count = sites.nunique()
    require(site_count >= min_site_count, f"this split needs {min_site_count} sites, and the stays have {site_count}")
    return sites


def get_shuffled_group_sizes(groups: pd.Series, salt: str) -> pd.Series:
    """Return the stay count of each group, in a pseudorandom order determined by `salt`."""
    sizes = groups.value_counts()
    return sizes.iloc[np.argsort(hash_ids(sizes.index, salt))]


def select_holdout_sites(sites: pd.Series, fraction: float, salt: str) -> pd.Index:
    """Select sites that cover about `fraction` of the stays: at least one site, and never all."""
    sizes = get_shuffled_group_sizes(sites, salt)
    # Sort a site with more than half of the stays last, so that it remains in the training split.
    sizes = sizes.iloc[np.argsort(sizes.to_numpy() > len(sites) / 2, kind="stable")]
    distance = (sizes.cumsum().iloc[:-1] - fraction * len(sites)).abs()
    return sizes.index[: distance.argmin() + 1]


def add_validation_split(stays: pd.DataFrame, is_test: pd.Series, sites: pd.Series | None, seed: int) -> pd.Series:
    """Divide the non-test stays into training and validation: by site if `sites` has enough, else by patient."""
    salt = f"validation {seed}"
    if sites is not None and sites[~is_test].nunique() >= MIN_SITES_FOR_SITE_VALIDATION:
        is_validation = sites.isin(select_holdout_sites(sites[~is_test], VALIDATION_FRACTION_OF_NON_TEST, salt))
    else:
        is_validation = hash_to_unit_interval(stays.patient_id, salt) < VALIDATION_FRACTION_OF_NON_TEST
    split = pd.Series(np.select([is_test, is_validation], ["test", "val"], "train"), stays.index)
    return remove_patient_overlap(split, stays.patient_id)


def split_by_site(stays: pd.DataFrame, test_sites: Sequence[str], seed: int) -> pd.Series:
    sites = get_validated_sites(stays, 2)
    for site in test_sites:
        require((sites == site).any(), f"no stay has the site {site}; correct --test-sites")
    is_test = sites.isin(test_sites or select_holdout_sites(sites, TEST_FRACTION, f"test {seed}"))
    require(not is_test.all(), "--test-sites leaves no site to train on; name fewer")
    return add_validation_split(stays, is_test, sites, seed)


def assign_fold_splits(stays: pd.DataFrame, folds: int, by: str, seed: int) -> list[pd.Series]:
    """Return each stay's split for every fold. Each stay is in the test split of exactly one fold."""
    sites = get_validated_sites(stays, folds) if by == "site" else None
    groups = stays.patient_id if sites is None else sites
    sizes = get_shuffled_group_sizes(groups, f"fold {seed}").sort_values(ascending=False, kind="stable")
    require(len(sizes) >= folds, f"{folds} folds need at least {folds} patients, but there are {len(sizes)}")
    # Greedy balancing: assign groups in descending size, each to the fold with the fewest stays so far.
    fold_sizes = np.zeros(folds, int)
    fold_by_group = {}
    for group, size in sizes.items():
        fold_by_group[group] = fold_sizes.argmin()
        fold_sizes[fold_by_group[group]] += size
    fold = groups.map(fold_by_group)
    return [add_validation_split(stays, fold == fold_index, sites, seed) for fold_index in range(folds)]


SPLIT_ALIASES = {
    **{split: split for split in SPLITS},
    "training": "train",
    **dict.fromkeys(("validation", "validate", "valid", "tuning", "tune"), "val"),
    **dict.fromkeys(("testing", "heldout", "holdout"), "test"),
}


def assign_splits(source_data: SourceData, config: BuildConfig) -> tuple[pd.Series, str]:
    """Return each stay's split (missing for an excluded stay) and a description of the split method."""
    stays = source_data.stays
    path = config.splits or source_data.splits
    if str(path) in (BY_SITE, BY_TIME):
        cohort = stays[~stays.excluded] if "excluded" in stays else stays
        if str(path) == BY_SITE:
            return split_by_site(cohort, config.test_sites, config.seed).reindex(stays.index), "choice of whole sites"
        caveat = ", though this format's dates are shifted at random" if source_data.has_shifted_dates else ""
        return split_by_time(cohort).reindex(stays.index), f"cut in time{caveat}"
    patients = stays.patient_id.astype(str)
    split_by_patient = None
    if path is not None:
        require(path.exists(), f"--splits {path} does not exist; pass {BY_SITE}, {BY_TIME}, a table or a directory")
        split_by_patient = read_benchmark_splits(path) if path.is_dir() else read_split_table(path, config.dialect)
    if path is None or split_by_patient is None:
        return split_by_fraction(hash_to_unit_interval(patients, f"split {config.seed}")), "seeded hash"
    require(patients.isin(split_by_patient.index).any(), f"{path} lists none of the input's patients; correct --splits")
    split = patients.map(split_by_patient)
    return (split.fillna("train"), "benchmark") if path.is_dir() else (split, "table")


def read_benchmark_splits(directory: Path) -> pd.Series:
    test = read_patient_flags(directory / "testset.csv")
    validation = read_patient_flags(directory / "valset.csv")
    test_patients, validation_patients = test[test].index, validation[validation].index
    require(test_patients.intersection(validation_patients).empty, f"{directory}: a patient is in two splits")
    split = pd.Series("train", test.index.union(validation.index))
    split[validation_patients] = "val"
    split[test_patients] = "test"
    return split


def read_patient_flags(path: Path) -> pd.Series:
    hint = "a --splits directory must contain the benchmark's testset.csv and valset.csv"
    require(path.is_file(), f"{path} is missing; {hint}")
    try:
        patient, flag = pd.read_csv(path, header=None, dtype=np.int64).to_numpy().T
    except ValueError:
        raise InputError(f"{path} is not the benchmark's file of SUBJECT_ID,flag rows; download it again") from None
    return pd.Series(flag == 1, patient.astype(str)).groupby(level=0).any()


def read_split_table(path: Path, dialect: Dialect) -> pd.Series | None:
    """Read each patient's split. MEDS allows other split names: exclude their patients, or return None if all are."""
    id_columns = dict.fromkeys(("patient_id", "subject_id"), NON_NULL_ID.as_optional())
    table = Table(path, id_columns | {"split": NON_NULL_TEXT}, dialect)
    require(any(map(table.has_column, id_columns)), f"{path} has no column patient_id; add it")
    rows = table.read()
    patient = rows.patient_id if table.has_column("patient_id") else rows.subject_id
    name = rows.split.str.lower().str.replace(r"[ _-]", "", regex=True)
    split = name.map(SPLIT_ALIASES)
    if table.has_column("patient_id"):
        table.raise_for_invalid_rows(split.isna(), "split is none of train, val and test; correct it")
    elif len(split) and split.isna().all():
        return None
    differs = split.notna() & (split != split.groupby(patient).transform("first"))
    table.raise_for_invalid_rows(differs, "the patient is in two splits; keep one")
    return split.groupby(patient).first()

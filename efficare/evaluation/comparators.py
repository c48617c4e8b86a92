"""Comparators for a model: baselines, other models and external scores such as APACHE or NEWS2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.artifacts.tracking import URI_SCHEMES
from efficare.data.dataset import SCORES_FILE, Dataset
from efficare.data.events import EPSILON_HOURS, parse_floats
from efficare.data.quality_checks import COMMON_SENTINELS
from efficare.evaluation.baselines.fit import BASELINE_TITLES
from efficare.evaluation.config import ScoreScopeConfig
from efficare.io.columns import VALUE, normalize_column_name
from efficare.io.dialect import Dialect
from efficare.io.sources import get_table_name
from efficare.io.table import read_column_names
from efficare.io.text import clean_typed_strings
from efficare.tasks.base import Samples, Task
from efficare.tasks.builtin import MORTALITY, InHospitalMortality
from efficare.tasks.label_files import ALIGNMENT_COLUMNS, LabelFile, read_aligned_rows
from efficare.tasks.types import Binary, Regression
from efficare.utils.errors import require
from efficare.utils.locations import parse_location

NON_SCORE_COLUMNS = (*ALIGNMENT_COLUMNS, "patient_id", "stay", "stay_index")
# Severity scores such as APACHE, SAPS and the admission SOFA summarize the first day.
DEFAULT_FIRST_HOUR = 24


def find_comparable_tasks(name: str, tasks: list[Task]) -> list[Task]:
    """Return the binary and regression tasks that have `name` as their name or as an output column."""
    normalized_name = normalize_column_name(name)
    tasks = [task for task in tasks if isinstance(task.kind, Binary | Regression)]
    return [task for task in tasks if normalized_name in map(normalize_column_name, (task.name, *task.columns))]


@dataclass(frozen=True)
class ExternalScore:
    """An external score, for which a higher value means a more likely outcome."""

    title: str
    values: pd.Series
    """The score values, indexed by the dataset's `stay`, and also by `hour` unless there is one value per stay."""
    task: str | None = None
    """The name of the task that the score predicts, if specified."""
    first_hour: int | None = None
    """The first hour at which the score is available, if specified."""

    @property
    def has_times(self) -> bool:
        return self.values.index.nlevels > 1

    def apply_scope(self, scope: ScoreScopeConfig) -> ExternalScore:
        """Apply the flags. --score-hour can delay the first hour that a mapping specifies, but never advance it."""
        first_hour = max(self.first_hour or 0, scope.score_hour or 0) or (None if scope.score_hour is None else 1)
        return replace(self, task=scope.score_task or self.task, first_hour=first_hour)

    def get_scope(self, tasks: list[Task]) -> tuple[list[Task], int]:
        """Return the tasks on which the score is compared, and the first hour of the comparison."""
        if not self.task and (matches := find_comparable_tasks(self.title, tasks)):
            return matches, self.first_hour or 1
        first_hour = self.first_hour or (1 if self.has_times else DEFAULT_FIRST_HOUR)
        if not self.task and self.has_times:
            return [task for task in tasks if isinstance(task.kind, Binary)], first_hour
        if self.task in (None, MORTALITY.name):  # includes mortality tasks with another prediction hour
            return [task for task in tasks if isinstance(task, InHospitalMortality)], first_hour
        return find_comparable_tasks(self.task or "", tasks), first_hour

    def align_to_samples(
        self, tasks: list[Task], samples: Mapping[str, Samples], stays: pa.Table
    ) -> dict[Task, np.ndarray]:
        """Return the score's value at each sample (NaN if missing), for each task for which it has any value."""
        applicable_tasks, first_hour = self.get_scope(tasks)
        require(
            applicable_tasks,
            f"{self.title} predicts {self.task or MORTALITY.name}, and no such binary or regression task is evaluated; "
            "if it predicts another task, pass that task in --score-task",
        )
        values_by_task = {}
        for task in applicable_tasks:
            stay_index, hour, *_ = samples[task.name]
            stay = stays["stay"].to_numpy()[stay_index]
            values = self.values.reindex(pd.MultiIndex.from_arrays([stay, hour]) if self.has_times else stay)
            values = values.where(hour >= first_hour)
            if values.notna().any():
                values_by_task[task] = values.to_numpy()
        require(
            values_by_task,
            f"{self.title} has no value for any evaluated sample from first_hour={first_hour}; "
            "check its stays and hours, and the task's prediction hour",
        )
        return values_by_task


def parse_score_column(file: LabelFile, column: str) -> pd.Series:
    cells = clean_typed_strings(pa.array(file.rows[column], pa.string()))
    numbers = pd.Series(parse_floats(cells), file.rows.index)
    is_invalid = numbers.isna() & np.asarray(cells.is_valid())
    if numbers.notna().any():
        file.raise_for_invalid_rows(is_invalid, f"{column} is not a number; correct it")
    return numbers


def read_scores(path: Path, dataset: Dataset, dialect: Dialect) -> list[ExternalScore]:
    titles = {normalize_column_name(title): title for title in read_column_names(path, dialect, ALIGNMENT_COLUMNS)}
    titles = {name: title for name, title in titles.items() if name not in NON_SCORE_COLUMNS}
    file = read_aligned_rows(path, dict.fromkeys(titles, VALUE), dataset, dialect)
    numbers = {name: parse_score_column(file, name) for name in titles}
    # Columns without any number are treated as comments.
    titles = {name: title for name, title in titles.items() if numbers[name].notna().any()}
    require(titles, f"{path} has no column of scores; add a numeric column other than stay_id")
    file.rows = file.rows.assign(**numbers)
    is_known = file.rows.stay_index >= 0
    require(is_known.any(), f"{path} has none of the dataset's stays; check its stay_id and --dataset")
    file.rows = file.rows[is_known].assign(stay=dataset.get_stay_arrays("all").stay[file.rows.stay_index[is_known]])
    if file.has_times:
        file.raise_for_invalid_rows(file.rows.hour.isna(), "the time is empty; fill it in, or remove the row")
    scores = []
    for name, title in titles.items():
        rows = file.rows[file.rows[name].notna() & ~file.rows[name].isin(dialect.missing_codes)]
        is_sentinel = rows[name].isin(COMMON_SENTINELS) & ~rows[name].isin(dialect.true_values)
        message = f"{title} may be a missing-value code; pass --missing-codes or --true-values"
        file.table.raise_for_invalid_rows(is_sentinel, message)
        rows = rows.drop_duplicates(["stay", "hour", name])
        message = f"a second {title} for the same stay and time; keep one, or add the column hour"
        file.table.raise_for_invalid_rows(rows.duplicated(["stay", "hour"]), message)
        if file.has_times:
            # A score becomes available at the first whole hour after it was recorded. The last one per hour is used.
            rows = rows.sort_values("hour")
            rows = rows.assign(hour=np.ceil(rows.hour - EPSILON_HOURS).astype(np.int64))
            rows = rows.drop_duplicates(["stay", "hour"], keep="last")
        scores.append(ExternalScore(title, rows.set_index(["stay", "hour"] if file.has_times else "stay")[name]))
    return scores


@dataclass
class Comparators:
    learners: list[str] = field(default_factory=list)
    scores: list[ExternalScore] = field(default_factory=list)
    models: list[str] = field(default_factory=list)


def resolve_comparators(
    names: Sequence[str], dataset: Dataset, dialect: Dialect, scope: ScoreScopeConfig
) -> Comparators:
    comparators = Comparators()
    stored_path = dataset.path / SCORES_FILE  # the external scores that the dataset's mapping defined
    stored_names = dataset.read_table(SCORES_FILE).column_names[1:] if stored_path.exists() else []
    for name in dict.fromkeys(names):
        if name in BASELINE_TITLES:
            comparators.learners.append(name)
        elif name in stored_names:
            stored_scope = dataset.manifest.score_scopes.get(name, {})
            scores = read_scores(stored_path, dataset, Dialect())
            comparators.scores += [replace(score, **stored_scope) for score in scores if score.title == name]
        elif name.startswith(URI_SCHEMES) or (parse_location(name).is_dir() and not get_table_name(Path(name))):
            comparators.models.append(name)
        else:
            path = parse_location(name)
            choices = ", ".join([*BASELINE_TITLES, *stored_names])
            require(path.exists(), f"--against {name} does not exist; pass a model, a table, or one of: {choices}")
            comparators.scores += read_scores(path, dataset, dialect)
    comparators.scores = [score.apply_scope(scope) for score in comparators.scores]
    titles = [*BASELINE_TITLES, *(score.title for score in comparators.scores)]
    for title in titles:
        require(titles.count(title) == 1, f"two comparators are named {title}; rename the score's column")
    return comparators

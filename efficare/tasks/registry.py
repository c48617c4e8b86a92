"""Look up the tasks that a dataset has labels for: built-in tasks first, then stored ones."""

from collections.abc import Sequence

from efficare.data.dataset import SPLITS, Dataset, encode_patient_ids
from efficare.data.privacy import is_reportable
from efficare.data.stays import Stays
from efficare.tasks import builtin
from efficare.tasks.base import Task, TaskSpec
from efficare.tasks.stored import get_task_error, list_stored_tasks, load_task
from efficare.tasks.types.base import count_distinct
from efficare.utils.console import print_table
from efficare.utils.errors import require


def has_samples(task: Task, stays: Stays) -> bool:
    # The first 100 stays nearly always have a sample, which avoids enumerating every hour of a large dataset.
    return any(len(task.get_samples(subset).hour) for subset in (stays.take(slice(100)), stays))


def get_builtin_tasks(stays: Stays) -> list[Task]:
    return [task for task in builtin.TASKS if has_samples(task, stays)]


def load_dataset_tasks(dataset: Dataset, names: Sequence[str] = ()) -> list[Task]:
    """Return the tasks in `names`, or all of the dataset's tasks if `names` is empty."""
    tasks = get_builtin_tasks(dataset.get_stay_arrays("all"))
    stored = list_stored_tasks(dataset.path)
    available_names = [*(task.name for task in tasks), *stored]
    hint = f"its tasks are: {', '.join(available_names) or 'none'}"
    for name in names:
        require(name in available_names, f"{dataset.path} has no labels for {name}; {hint}")
    if not names:
        return tasks + [load_task(dataset, name) for name in stored if not get_task_error(dataset, name)]
    builtin_tasks = [task for task in tasks if task.name in names]
    return builtin_tasks + [load_task(dataset, name) for name in stored if name in names]


def load_labelled_tasks(dataset: Dataset, specs: Sequence[TaskSpec]) -> list[Task]:
    """Return the dataset's tasks that match a model's `specs`, in the model's order and label encoding."""
    names = [spec.name for spec in specs]
    tasks_by_name = {task.name: task for task in get_builtin_tasks(dataset.get_stay_arrays("all"))}
    tasks_by_name |= {name: load_task(dataset, name) for name in list_stored_tasks(dataset.path) if name in names}
    return [tasks_by_name[spec.name].align_labels_to(spec) for spec in specs if spec.name in tasks_by_name]


def format_sample_summary(task: Task, dataset: Dataset, split: str) -> str:
    """Format the sample count, with the label's rate or mean if it covers enough patients to be reportable."""
    stay_index, _, label = task.get_samples(dataset.get_stay_arrays(split))
    if not len(label):
        return "–"
    if not is_reportable(count_distinct(encode_patient_ids(dataset.get_stays(split))[stay_index])):
        return f"{len(label):,}"
    return f"{len(label):,} ({task.kind.format_label_summary(label)})"


def format_task_heading(task: TaskSpec) -> str:
    return task.name + (f", at hour {task.hour}" if task.hour else "")


def print_sample_counts(dataset: Dataset, tasks: Sequence[Task]) -> None:
    rows = [
        [format_task_heading(task), *(format_sample_summary(task, dataset, split) for split in SPLITS)]
        for task in tasks
    ]
    print_table(["Samples (mean label)", *SPLITS], rows)

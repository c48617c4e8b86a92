"""Task types: binary, multilabel, multiclass, regression and remaining length of stay."""

from collections.abc import Mapping
from typing import Any

from efficare.tasks.types.base import TaskType
from efficare.tasks.types.binary import Binary, Multilabel
from efficare.tasks.types.multiclass import Multiclass
from efficare.tasks.types.regression import Regression
from efficare.tasks.types.remaining_stay import RemainingStay
from efficare.utils.config import convert_lists_to_tuples

__all__ = ["Binary", "Multiclass", "Multilabel", "Regression", "RemainingStay", "TaskType", "deserialize_task_type"]
TASK_TYPES_BY_NAME = {kind.name: kind for kind in (Binary, Multilabel, Multiclass, Regression, RemainingStay)}


def deserialize_task_type(serialized: Mapping[str, Any]) -> TaskType:
    """Rebuild a task type from the output of `TaskType.to_dict`."""
    fields = convert_lists_to_tuples(serialized)
    return TASK_TYPES_BY_NAME[str(fields.pop("name"))](**fields)

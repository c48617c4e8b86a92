"""Selection of the dataset's tokens that a model uses as input."""

import difflib
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.benchmark import ALL_ITEMS
from efficare.data.events import compute_item_ids
from efficare.data.privacy import MIN_PATIENTS
from efficare.data.vocabulary import Vocabulary
from efficare.io.text import normalize_text
from efficare.utils.errors import InputError

# Items with such names record a decision to limit care, which a model would learn instead of the illness.
CODE_STATUS_PATTERN = (
    r"(?i)code.?status|comfort.?(care|meas)|\bcmo\b|\bdn[ri]\b|do.not.(resus|intub)|cpr.not|palliat|hospice"
    r"|withdraw\w*.(of.)?(care|support)"
)


def select_tokens(vocabulary: Vocabulary, min_count: int, without: Collection[str]) -> np.ndarray:
    mask = vocabulary.get_frequent_mask(min_count)
    if "code-status" in without:
        mask &= ~get_code_status_mask(vocabulary)
    if "other-variables" in without:
        mask &= is_benchmark_variable(vocabulary)
    return mask


def mentions_code_status(names: np.ndarray) -> np.ndarray:
    normalized = pc.replace_substring_regex(pa.array(names, pa.string()), r"[\s_]+", " ")
    return pc.match_substring_regex(normalized, CODE_STATUS_PATTERN).to_numpy(zero_copy_only=False)


def get_code_status_mask(vocabulary: Vocabulary) -> np.ndarray:
    """Return a mask of all tokens of code-status items, since a removed text token would fall back to its item's."""
    is_match = mentions_code_status(vocabulary.display_names)
    item = vocabulary.table["item"].to_numpy()
    return np.isin(item, item[is_match])


def is_benchmark_variable(vocabulary: Vocabulary) -> np.ndarray:
    items = [{"source": source, "key": str(item)} for source in ("chart", "lab") for item in ALL_ITEMS]
    keys = compute_item_ids(pa.Table.from_pylist(items))
    # The id of an item from the generic tables includes its unit. A token without a key is matched by id.
    table = vocabulary.table
    token_keys = compute_item_ids(pa.table({"source": table["source"], "key": table["key"].fill_null("")}))
    return np.isin(table["item"].to_numpy(), keys) | np.isin(token_keys, keys)


def normalize_names(names: Iterable[str]) -> np.ndarray:
    return normalize_text(pa.array(list(names), pa.string())).to_numpy(zero_copy_only=False)


def get_item_name_mask(vocabulary: Vocabulary, names: Collection[str]) -> np.ndarray:
    """Return a mask of the tokens whose item name is in `names`, in any source or unit."""
    return np.isin(normalize_names(vocabulary.table["name"].to_pylist()), normalize_names(names))


def drop_items(vocabulary: Vocabulary, names: Collection[str]) -> Vocabulary:
    return Vocabulary(vocabulary.table.filter(pa.array(~get_item_name_mask(vocabulary, names))), vocabulary.sources)


def require_items(vocabulary: Vocabulary, names: Collection[str]) -> None:
    """Raise InputError for a name that is not in the vocabulary, since a typo would silently exclude nothing."""
    known_names = vocabulary.table["name"].to_pylist()
    name_by_normalized = dict(zip(normalize_names(known_names), known_names, strict=True))
    for name, normalized in zip(names, normalize_names(names), strict=True):
        if normalized not in name_by_normalized:
            matches = difflib.get_close_matches(normalized, name_by_normalized, cutoff=0)
            closest = "; ".join(name_by_normalized[match] for match in matches)
            raise InputError(
                f"item '{name}' is not in the vocabulary, which requires {MIN_PATIENTS} training patients; "
                f"the closest are: {closest}"
            )

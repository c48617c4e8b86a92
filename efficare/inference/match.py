"""`efficare match`: proposes matches between a dataset's items and a model's. It reads vocabularies, not events."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from efficare.artifacts.bundle import load_bundle
from efficare.data.dataset import Dataset
from efficare.data.similarity import (
    IDENTITY_CONVERSION,
    Conversion,
    find_best_conversion,
    find_similar_names,
    tokenize_name,
)
from efficare.data.vocabulary import Vocabulary
from efficare.inference.config import MatchConfig
from efficare.utils.config import format_toml_value
from efficare.utils.console import log_info
from efficare.utils.outputs import write_file_atomically

# The weight of name similarity in a pair's score. The remaining weight goes to value distribution similarity.
NAME_WEIGHT = 0.6
MIN_NAME_SIMILARITY = 0.5
CONVERSION_PENALTY = 0.05
UNIT_MISMATCH_PENALTY = 0.05
MIN_SCORE = 0.5
CONFIDENT_SCORE = 0.65
# If several dataset items match one model item, prefer the more frequently charted one.
LOG_EVENT_COUNT_WEIGHT = 0.1
COLUMNS = ["item", "source", "key", "name", "unit", "events"]


class Proposal(NamedTuple):
    dataset_item: dict[str, Any]
    model_item: dict[str, Any]
    """A row of the model's vocabulary. `dataset_item` is a row of the dataset's."""
    conversion: Conversion
    score: float
    distance: float

    def get_priority(self) -> tuple[bool, float]:
        frequency_bonus = LOG_EVENT_COUNT_WEIGHT * np.log1p(self.dataset_item["events"])
        return self.score >= CONFIDENT_SCORE, self.score + frequency_bonus


def match_items(config: MatchConfig) -> None:
    vocabulary = load_bundle(config.model, config.tracking_uri).vocabulary
    proposals = propose_matches(vocabulary, Dataset(config.dataset))
    text = "\n".join(format_mapping_lines(proposals)) + "\n"
    if config.out is None:
        print(text, end="")
        return
    with write_file_atomically(config.out) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    confident_count = sum(proposal.score >= CONFIDENT_SCORE for proposal in proposals)
    weak_count = len(proposals) - confident_count
    log_info(f"Wrote {confident_count} matches and {weak_count} weak matches to {config.out}; check each")


def list_numeric_items(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    rows = vocabulary.table.filter(vocabulary.is_numeric).select(COLUMNS).to_pylist()
    quantiles = vocabulary.quantiles[vocabulary.is_numeric].astype(float)
    return [
        row | {"unit": row["unit"] or "", "words": tokenize_name(row["name"]), "quantiles": item_quantiles}
        for row, item_quantiles in zip(rows, quantiles, strict=True)
    ]


def propose_matches(vocabulary: Vocabulary, dataset: Dataset) -> list[Proposal]:
    """Match the numeric items that the model lacks or has in another unit. Each model item is assigned at most once."""
    model_items = {item["item"]: item for item in list_numeric_items(vocabulary)}
    dataset_items = list_numeric_items(dataset.read_vocabulary())
    item_ids = np.array([item["item"] for item in dataset_items], np.int64)
    mapped_ids = dataset.build_item_id_mapper(vocabulary)(item_ids).tolist()
    existing_matches = []
    unmatched_dataset_items = []
    for item, item_id in zip(dataset_items, mapped_ids, strict=True):
        if item_id in model_items:
            existing_matches.append(compare_items(item, model_items[item_id], 1))
        else:
            unmatched_dataset_items.append(item)
    unmatched_model_items = [model_items[item_id] for item_id in sorted(model_items.keys() - set(mapped_ids))]
    dataset_words = [item["words"] for item in unmatched_dataset_items]
    model_words = [item["words"] for item in unmatched_model_items]
    candidates = [
        compare_items(unmatched_dataset_items[dataset_index], unmatched_model_items[model_index], similarity)
        for dataset_index, model_index, similarity in find_similar_names(dataset_words, model_words)
        if similarity >= MIN_NAME_SIMILARITY
    ]
    proposals = [proposal for proposal in existing_matches if proposal.conversion != IDENTITY_CONVERSION]
    assigned_ids: set[int] = set()
    for proposal in sorted(candidates, key=Proposal.get_priority, reverse=True):
        pair_ids = {proposal.dataset_item["item"], proposal.model_item["item"]}
        if proposal.score >= MIN_SCORE and not pair_ids & assigned_ids:
            proposals.append(proposal)
            assigned_ids |= pair_ids
    return proposals


def compare_items(dataset_item: dict[str, Any], model_item: dict[str, Any], name_similarity: float) -> Proposal:
    conversion, distance = find_best_conversion(dataset_item["quantiles"], model_item["quantiles"], model_item["words"])
    score = NAME_WEIGHT * name_similarity + (1 - NAME_WEIGHT) * np.exp(-distance)
    units = {item["unit"].lower() for item in (dataset_item, model_item) if item["unit"]}
    score -= CONVERSION_PENALTY if conversion != IDENTITY_CONVERSION else UNIT_MISMATCH_PENALTY * (len(units) > 1)
    return Proposal(dataset_item, model_item, conversion, float(score), distance)


def format_mapping_lines(proposals: list[Proposal]) -> Iterator[str]:
    yield "# Proposed from names, units and distributions. Check each line, add them to your mapping, and build again."
    yield "# Distance is 0 for equal distributions, 1 for a shift by their spread. Weak matches are commented out."
    yield "[items]"
    # TOML keys must be unique, so items with the same name are written as an array.
    by_name = sorted(proposals, key=lambda proposal: proposal.dataset_item["name"])
    for name, group in groupby(by_name, lambda proposal: proposal.dataset_item["name"]):
        entries = list(group)
        key = format_toml_value(name)
        if len(entries) == 1:
            yield format_proposal(entries[0], prefix=f"{key} = ")
        else:
            yield from (f"{key} = [", *("  " + format_proposal(entry, suffix=",") for entry in entries), "]")


def format_proposal(proposal: Proposal, prefix: str = "", suffix: str = "") -> str:
    """Format an item rule as a line of TOML, between `prefix` and `suffix`. A weak match is commented out."""
    dataset_item, model_item, conversion, score, distance = proposal
    keys = {"from_source": dataset_item["source"]}
    if dataset_item["unit"]:
        keys["from_unit"] = dataset_item["unit"]
    keys |= {"source": model_item["source"], "name": model_item["name"], "unit": model_item["unit"]}
    # Omit a key that is derived from the name and the unit.
    if model_item["key"] and "\x1f" not in model_item["key"] and model_item["key"] != model_item["name"]:
        keys["item"] = model_item["key"]
    if conversion != IDENTITY_CONVERSION:
        keys |= {name: round(amount, 6) for name, amount in conversion._asdict().items()}
    fields = ", ".join(f"{key} = {format_toml_value(value)}" for key, value in keys.items())
    comment_mark = "" if score >= CONFIDENT_SCORE else "# "
    return f"{comment_mark}{prefix}{{ {fields} }}{suffix}  # distance {distance:.2f}"

"""A model's token vocabulary, the matching of any dataset's items to it, and the encoding of their events."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.bins import EDGE_COUNT, QUANTILE_COUNT, ValueDistribution, as_float32, compute_value_bins
from efficare.data.encoded import EncodedEvents
from efficare.data.events import NO_TEXT, build_name_key, compute_item_ids, hash_texts
from efficare.data.ids import search_sorted
from efficare.utils.errors import require
from efficare.utils.jit import jit

MIN_NUMERIC_PATIENT_FRACTION = 0.04
UNKNOWN = -1
BODY_MEASURES = ("weight", "height")
Binning = Literal["quantile", "even"]

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("source", "key", "word", "name", "unit", "text_value"), pa.string()),
        **dict.fromkeys(("item", "text", "events", "patients"), pa.int64()),
        "role": pa.string(),
        "role_factor": pa.float64(),
        **dict.fromkeys(ValueDistribution._fields, pa.list_(pa.float32())),
    }
)


def to_fasttext_word(name: str, text_value: str | None) -> str:
    """Return the FastText word of a token, such as `heart-rate` or `heart-rhythm_asystole`."""
    parts = [name] if text_value is None else [name, text_value]
    return "_".join("-".join(part.replace("\0", " ").lower().split()) for part in parts)


class Vocabulary:
    """A token is a row of the table: an item, or an item with a text value. Rows are ordered by source."""

    def __init__(self, table: pa.Table, sources: Sequence[str], binning: Binning = "quantile") -> None:
        self.table = table
        self.sources = list(sources)
        self.binning = binning
        source = pc.index_in(table["source"], pa.array(self.sources, pa.string())).fill_null(-1).to_numpy()
        require((np.diff(source, prepend=0) >= 0).all(), "the vocabulary is damaged; build or train again")
        self.source = source.astype(np.int32)
        self.edges = self.get_column_matrix(f"{binning}_edges", EDGE_COUNT)
        self.quantiles = self.get_column_matrix("knots", QUANTILE_COUNT)
        self.quantile_ranks = self.get_column_matrix("knot_ranks", QUANTILE_COUNT)
        self.is_numeric = ~np.isnan(self.quantiles[:, 0])
        self.role = pc.index_in(table["role"], pa.array(BODY_MEASURES)).fill_null(-1).to_numpy()
        self.role_factor = table["role_factor"].fill_null(1.0).to_numpy()
        self.items = table["item"].to_numpy()
        self.texts = table["text"].to_numpy()
        self.hash_table = _build_hash_table(*self.list_features())

    def list_features(self) -> tuple[np.ndarray, np.ndarray]:
        """Return feature hashes and their tokens. A text is listed under its exact and its normalized id.

        A model then reads datasets of any format. Of texts with one normalized form, the most frequent is used.
        """
        (text_tokens,) = np.nonzero(self.texts != NO_TEXT)
        text_tokens = text_tokens[np.argsort(-self.table["events"].to_numpy()[text_tokens], kind="stable")]
        values = self.table["text_value"].take(text_tokens).combine_chunks()
        aliases = [self.items[text_tokens] ^ hash_texts(values, normalize) for normalize in (False, True)]
        features = np.concatenate([self.items ^ self.texts, *aliases])
        tokens = np.concatenate([np.arange(len(self)), text_tokens, text_tokens])
        first = np.sort(np.unique(features, return_index=True)[1])  # token ids get the shortest probe sequences
        return features[first], tokens[first]

    @cached_property
    def map_item_ids(self) -> ItemMatcher:
        """A callable that maps another dataset's items to their ids in this vocabulary."""
        return ItemMatcher(self.table)

    def __len__(self) -> int:
        return self.table.num_rows

    @property
    def words(self) -> list[str]:
        return self.table["word"].to_pylist()

    @cached_property
    def display_names(self) -> np.ndarray:
        """The human-readable name of each token, such as `Heart Rate` or `Heart Rhythm: Asystole`."""
        names = self.table["name"]
        return pc.coalesce(pc.binary_join_element_wise(names, self.table["text_value"], ": "), names).to_numpy()

    @cached_property
    def max_patient_count(self) -> int:
        """The largest patient count of any token, which approximates the size of the training split."""
        return int(self.table["patients"].fill_null(1).to_numpy().max(initial=1))

    @cached_property
    def patient_fraction(self) -> np.ndarray:
        return self.table["patients"].fill_null(1).to_numpy() / self.max_patient_count

    def get_top_numeric_tokens(self, count: int) -> np.ndarray:
        """Return the top `count` numeric tokens by event count × patient fraction, in descending order."""
        events = self.table["events"].to_numpy()
        (eligible,) = np.nonzero(self.is_numeric & (self.patient_fraction >= MIN_NUMERIC_PATIENT_FRACTION))
        return eligible[np.argsort(-(events * self.patient_fraction)[eligible], kind="stable")[:count]]

    def get_column_matrix(self, column: str, width: int) -> np.ndarray:
        """Return a list column as tokens × `width`, with NaN for non-numeric tokens."""
        matrix = np.full((len(self), width), np.nan, np.float32)
        lists = self.table[column]
        matrix[lists.is_valid().to_numpy()] = pc.list_flatten(lists).to_numpy().reshape(-1, width)
        return matrix

    def get_frequent_mask(self, min_count: int) -> np.ndarray:
        """Return a mask of the tokens whose word occurs at least `min_count` times in the training split."""
        word = self.table["word"].combine_chunks().dictionary_encode().indices.to_numpy()
        return np.bincount(word, self.table["events"].to_numpy())[word] >= min_count

    def find_tokens(self, item: np.ndarray, text: np.ndarray) -> np.ndarray:
        """Return the token of each event. An unknown text value falls back to its item's token."""
        return _find_tokens(item, text, self.hash_table)

    def encode(self, events: Mapping[str, np.ndarray]) -> EncodedEvents:
        token = self.find_tokens(events["item"], events["text"])
        value = as_float32(events["value"])
        corrections = (events.get("counts_from"), events.get("replaced"), events.get("rank"))
        return EncodedEvents(events["hour"], token, compute_value_bins(value, token, self.edges), value, *corrections)


class ItemMatcher:
    """Matches items by key and unit, then by key alone. An item without a key is matched by name and unit.

    A key or name that is ambiguous among the model's items matches none of them.
    """

    def __init__(self, tokens: pa.Table) -> None:
        self.items, first_tokens, item_index = np.unique(tokens["item"].to_numpy(), True, True)
        known_items = tokens.select(["source", "key", "name", "unit"]).take(first_tokens)
        known_items = known_items.set_column(3, "unit", known_items["unit"].fill_null(""))
        name_key = build_name_key(known_items["name"].fill_null(""), known_items["unit"])
        name_keys = known_items.set_column(1, "key", name_key)
        has_key = known_items["key"].is_valid().to_numpy()
        key_ids = np.where(has_key, compute_item_ids(known_items), self.items)
        by_key = get_unique_mask(key_ids)
        by_name = get_unique_mask(compute_item_ids(name_keys))
        aliases = [(self.items, np.ones(len(self.items), bool)), (key_ids, by_key)]
        # Datasets of formats 1 and 2 hash exact names and units, and later ones hash the normalized form.
        for normalize in (False, True):
            aliases += [
                (compute_item_ids(name_keys, False, normalize), by_name),
                (compute_item_ids(known_items, True, normalize), has_key),
            ]
        # np.unique keeps the first of equal ids: an item's id precedes any alias, and a frequent item a rare one.
        event_counts = np.bincount(item_index, tokens["events"].fill_null(0).to_numpy(), len(self.items))
        order = np.argsort(-event_counts, kind="stable")
        self.ids, first = np.unique(np.concatenate([ids[order[mask[order]]] for ids, mask in aliases]), True)
        self.model_ids = np.concatenate([self.items[order[mask[order]]] for _, mask in aliases])[first]
        self.unit_agnostic_ids = self.items[by_key & (key_ids == self.items)]
        body_measures = tokens.select(["item", "role_factor"]).drop_null()
        self.factors = {token["item"]: token["role_factor"] for token in body_measures.to_pylist()}

    def __call__(self, items: pa.Table, ids: np.ndarray) -> np.ndarray:
        """Return the model's id for each item. An unmatched item keeps its entry in `ids`."""
        if not len(self.ids):
            return ids
        index = search_sorted(self.ids, ids)
        is_matched = index >= 0
        model_ids = np.where(is_matched, self.model_ids[index], ids)
        if not is_matched.all():
            key_ids = compute_item_ids(items)
            by_key = ~is_matched & np.isin(key_ids, self.unit_agnostic_ids)
            # A weight or height matches by key alone only if its unit conversion factor is also equal.
            factors = items["role_factor"].to_numpy()
            for row in np.flatnonzero(by_key & ~np.isnan(factors)):
                by_key[row] = self.factors.get(key_ids[row], factors[row]) == factors[row]
            model_ids[by_key] = key_ids[by_key]
        return model_ids


def get_unique_mask(ids: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    return counts[inverse] == 1


@jit()
def _build_hash_table(features: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Build a hash table with linear probing. Features are already hashes, so their low bits select the slot."""
    size = 1
    while size <= 4 * len(features):
        size *= 2
    slots = np.full((size, 2), UNKNOWN, np.int64)
    for index, feature in enumerate(features):
        slot = feature & (size - 1)
        while slots[slot, 1] != UNKNOWN:
            slot = (slot + 1) & (size - 1)
        slots[slot, 0] = feature
        slots[slot, 1] = tokens[index]
    return slots


@jit()
def _find_tokens(item: np.ndarray, text: np.ndarray, slots: np.ndarray) -> np.ndarray:
    tokens = np.empty(len(item), np.int32)
    mask = len(slots) - 1
    for event in range(len(item)):
        for feature in (item[event] ^ text[event], item[event]):
            slot = feature & mask
            while slots[slot, 0] != feature and slots[slot, 1] != UNKNOWN:
                slot = (slot + 1) & mask
            tokens[event] = slots[slot, 1]
            if tokens[event] != UNKNOWN:
                break
    return tokens

"""Stage 3: aggregate the counts of the training shards into features and value bins.

Each patient belongs to exactly one shard, so patient counts can be summed across shards like event counts.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from efficare.data import vocabulary
from efficare.data.bins import ValueDistribution
from efficare.data.events import NO_TEXT
from efficare.data.privacy import count_patients, is_reportable, merge_patient_sets
from efficare.data.quantiles import HISTOGRAM_SCHEMA, build_distribution_columns, build_histogram, fit_distributions
from efficare.data.vocabulary import to_fasttext_word
from efficare.io.arrays import factorize_rows
from efficare.io.text import normalize_text, normalize_units
from efficare.utils.jit import jit
from efficare.utils.outputs import write_file_atomically
from spark_jobs.layout import Layout
from spark_jobs.parse import TEXT_SCHEMA, get_patient_sets, get_shard_index
from spark_jobs.shuffle import PartitionInput, ShuffleBlock, partition_table, serialize_block

FEATURE_COUNT_SCHEMA = pa.schema(dict.fromkeys(("item", "text", "events", "patients"), pa.int64()))
FEATURE_SCHEMA = pa.schema(
    vocabulary.SCHEMA.field(name) for name in (*FEATURE_COUNT_SCHEMA.names, "text_value", *ValueDistribution._fields)
)
FORWARDED_BLOCK_KINDS = ("stays", "status counts", "items", "quality counts", "source counts")


def count_shard(
    layout: Layout, events: dict[str, np.ndarray], item: np.ndarray, item_ids: np.ndarray
) -> Iterator[ShuffleBlock]:
    """Yield one shard's feature counts and histograms. `item` indexes `item_ids`; events are grouped by patient."""
    patient = layout.patient[events["stay"]]
    numeric_indices = np.flatnonzero(~np.isnan(events["value"]))
    text_indices = np.flatnonzero(events["text"])
    item_events, item_patients, _ = count_codes(item, patient, len(item_ids))
    items = [item_ids, np.full(len(item_ids), NO_TEXT), item_events, item_patients]
    yield from partition_table("counts", pa.table(items, FEATURE_COUNT_SCHEMA), get_shard_index(item_ids, layout))

    feature = pa.array(events["item"][text_indices] ^ events["text"][text_indices]).dictionary_encode()
    *counts, example_index = count_codes(feature.indices.to_numpy(), patient[text_indices], len(feature.dictionary))
    text = events["text"][text_indices[example_index]]
    texts = [events["item"][text_indices[example_index]], text, *counts]
    yield from partition_table("counts", pa.table(texts, FEATURE_COUNT_SCHEMA), get_shard_index(text, layout))

    histogram = build_histogram(
        item[numeric_indices], item_ids, events["value"][numeric_indices], patient[numeric_indices]
    )
    yield from partition_table("histogram", histogram, get_shard_index(histogram["item"].to_numpy(), layout))


@jit()
def count_codes(code: np.ndarray, patient: np.ndarray, code_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each code, its event count, its patient count and the index of one of its events."""
    event_counts = np.zeros(code_count, np.int64)
    patient_counts = np.zeros(code_count, np.int64)
    example_index = np.zeros(code_count, np.int64)
    last_patient = np.full(code_count, -1)
    for event in range(len(code)):
        event_counts[code[event]] += 1
        patient_counts[code[event]] += last_patient[code[event]] != patient[event]
        last_patient[code[event]] = patient[event]
        example_index[code[event]] = event
    return event_counts, patient_counts, example_index


def aggregate_shard(layout: Layout, shard: int, partition: PartitionInput) -> Iterator[ShuffleBlock]:
    """Aggregate one shard's features. Only those with at least MIN_PATIENTS patients are sent to the driver."""
    texts = partition.take("texts", TEXT_SCHEMA)
    texts_path = layout.directory / "texts" / f"part-{shard:05d}.parquet"
    with write_file_atomically(texts_path, layout.scratch_directory) as path:
        pq.write_table(texts, path, use_dictionary=False)

    sums = [(name, "sum") for name in FEATURE_COUNT_SCHEMA.names[2:]]
    counts = partition.take("counts", FEATURE_COUNT_SCHEMA)
    counts = counts.group_by(["item", "text"], use_threads=False).aggregate(sums)
    counts = counts.rename_columns({f"{name}_sum": name for name, _ in sums})
    counts = counts.filter(is_reportable(counts["patients"].to_numpy()))
    distributions = fit_distributions(partition.take("histogram", HISTOGRAM_SCHEMA))
    columns = {name: counts[name] for name in FEATURE_COUNT_SCHEMA.names}
    columns["text_value"] = texts["text_value"].take(pc.index_in(counts["text"], texts["text"]))
    columns |= build_distribution_columns(distributions, counts)
    yield serialize_block("features", pa.table(columns, FEATURE_SCHEMA))
    for kind in FORWARDED_BLOCK_KINDS:
        yield from (ShuffleBlock(shard, kind, content) for content in partition.contents[kind])


def select_item_names(variants: pa.Table) -> pa.Table:
    """Return one row per item, with its most frequent name and unit.

    An item with at least MIN_PATIENTS patients appears in shareable outputs, so its name and unit must each reach that
    count too: the name of a key may be one patient's free text. An item without such a name is named after its key.
    """
    is_public = has_enough_patients(variants, variants["item"])
    for column_name, normalize in {"name": normalize_text, "unit": normalize_units}.items():
        is_allowed = has_enough_patients(variants, normalize(variants[column_name])) | ~is_public
        index = variants.column_names.index(column_name)
        variants = variants.set_column(index, column_name, pc.if_else(is_allowed, variants[column_name], ""))
    variants = variants.append_column("has_name", pc.not_equal(variants["name"], ""))
    ordered = variants.sort_by([(name, "descending") for name in ("has_name", "rows", "name", "unit")])
    named = ordered.take(np.unique(ordered["item"].to_numpy(), return_index=True)[1])
    name = pc.if_else(named["has_name"], named["name"], pc.binary_join_element_wise("Item", named["key"], " "))
    named = named.drop_columns("name").append_column("name", name)
    return named.select(["item", "source", "key", "name", "unit", "role", "role_factor"])


def has_enough_patients(variants: pa.Table, value: pa.ChunkedArray) -> np.ndarray:
    """Return, for each variant, whether at least MIN_PATIENTS patients have its item with the same `value`."""
    group, _ = factorize_rows(variants["item"].combine_chunks(), value.combine_chunks())
    return is_reportable(count_patients(merge_patient_sets(group, len(variants), get_patient_sets(variants))))[group]


def build_vocabulary(features: pa.Table, items: pa.Table, sources: list[str]) -> pa.Table:
    feature_items = items.take(pc.index_in(features["item"], items["item"]))
    is_item = pc.equal(features["text"], NO_TEXT)
    columns = {name: features[name] for name in features.column_names}
    columns |= {name: feature_items[name] for name in ("source", "key", "name", "unit")}
    columns |= {name: pc.if_else(is_item, feature_items[name], None) for name in ("role", "role_factor")}
    names, text_values = feature_items["name"].to_pylist(), features["text_value"].to_pylist()
    columns["word"] = list(map(to_fasttext_word, names, text_values, strict=True))
    # The item-level token counts only the events that have no token for their text value.
    _, item = np.unique(features["item"].to_numpy(), return_inverse=True)
    events = features["events"].to_numpy()
    is_item = is_item.to_numpy()
    columns["events"] = events - is_item * np.bincount(item, events * ~is_item).astype(np.int64)[item]
    table = pa.table(columns, vocabulary.SCHEMA)
    source = pc.index_in(table["source"], pa.array(sources, pa.string())).to_numpy()
    return table.take(np.lexsort([table["text"].to_numpy(), table["item"].to_numpy(), source]))

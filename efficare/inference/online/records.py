"""Encodes events as fixed-size records of a model's tokens, with the same rules that `efficare build` applies."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from efficare.artifacts.bundle import Bundle
from efficare.data import quality_checks
from efficare.data.alignment import (
    DIGEST_BITS,
    DIGEST_MASK,
    HAS_STORE_TIME,
    IS_INPUT,
    AlignedEvents,
    RawEvents,
    align_events,
)
from efficare.data.bins import as_float32, compute_value_bins
from efficare.data.corrections import resolve_corrections
from efficare.data.encoded import EncodedEvents, VersionTimes
from efficare.data.event_order import SortKeys, compute_dense_ranks
from efficare.data.events import HOUR_MICROSECONDS, MAX_STAY_HOURS, NO_TEXT, splitmix64, to_hour_bucket
from efficare.data.row_status import RowStatus
from efficare.data.rules import EventRules
from efficare.data.vocabulary import Vocabulary
from efficare.inference.online.inputs import raise_for_invalid_rows
from efficare.io.dialect import Dialect
from efficare.utils.errors import InputError

# Times are seconds since admission, negative before it. An event_id of 0 means that the event has no id.
# `efficare.data.alignment` documents the digest and the bits of `flags`.
RECORD = np.dtype(
    [
        ("available", "<i4"),
        ("charted", "<i4"),
        ("token", "<i4"),
        ("value", "<f4"),
        ("event_id", "<i8"),
        ("digest", "<u4"),
        ("flags", "u1"),
    ]
)
NO_RECORDS = np.empty(0, RECORD)
ROW_ERROR_MESSAGES = {
    RowStatus.NO_ID: "stay_id is empty; fill it in, or remove the row",
    RowStatus.NAMES_AN_UNKNOWN_STAY: "stay_id is not admitted; admit it first",
    RowStatus.ID_IN_ANOTHER_FORMAT: "stay_id is not admitted, but differs from one only in case or leading zeros",
    RowStatus.NO_TIME: "time is empty; fill it in, or remove the row",
    RowStatus.NO_NAME: "name is empty, and so is item; fill in one, or remove the row",
}


def get_online_rules(bundle: Bundle, dialect: Dialect) -> EventRules:
    """Return the model's rules, merged with `dialect`. Availability times always apply, even if training used none."""
    rules = bundle.rules
    missing_codes = (set(rules.missing_codes) - set(dialect.true_values)) | set(dialect.missing_codes)
    true_values = (*rules.true_values, *dialect.true_values)
    return replace(rules, event_time="available", missing_codes=tuple(missing_codes), true_values=true_values)


def check_open_stay_lengths(events: RawEvents, admitted: np.ndarray, hours: np.ndarray) -> None:
    """Reject events beyond MAX_STAY_HOURS in open stays, which a mistyped year would extend by decades."""
    row, stay = events.pairs
    is_too_late = np.zeros(len(events.status), bool)
    elapsed = events.charted[row] - admitted[stay]
    is_too_late[row] = np.isnan(hours[stay]) & (elapsed > MAX_STAY_HOURS * HOUR_MICROSECONDS)
    message = f"time is over the limit of {MAX_STAY_HOURS:,} hours after admitted_at; check both years"
    raise_for_invalid_rows("events", is_too_late, message)


def align_to_vocabulary(
    vocabulary: Vocabulary, events: RawEvents, admitted: np.ndarray, hours: np.ndarray, rules: EventRules
) -> AlignedEvents:
    aligned = align_events(events, admitted, np.fmin(hours, MAX_STAY_HOURS), rules, vocabulary.map_item_ids)
    if np.isin(aligned.values.number, quality_checks.COMMON_SENTINELS).any():
        raise_for_sentinel_value(vocabulary, aligned, rules)
    return assign_content_ids(aligned) if rules.drops_duplicates else aligned


def assign_content_ids(aligned: AlignedEvents) -> AlignedEvents:
    """Assign each event without an id a hash of the fields that a build deduplicates on, so duplicates get one id."""
    event_id = np.zeros(len(aligned.stay), np.int64) if aligned.event_id is None else aligned.event_id
    content_id = np.zeros(len(event_id), np.uint64)
    for column in (aligned.item_ids[aligned.item], aligned.get_content(), aligned.charted, aligned.available.clip(0)):
        content_id = splitmix64(content_id + column.astype(np.int64).view(np.uint64))
    version = np.where(event_id == 0, 0, 0 if aligned.version is None else aligned.version)
    return aligned._replace(event_id=np.where(event_id == 0, content_id.view(np.int64), event_id), version=version)


def raise_for_dropped_rows(events: RawEvents) -> None:
    """Reject the rows that a build would drop and count. An online caller gets no counts, and can still fix them."""
    for status, message in ROW_ERROR_MESSAGES.items():
        raise_for_invalid_rows("events", events.status == status, message)


def raise_for_sentinel_value(vocabulary: Vocabulary, aligned: AlignedEvents, rules: EventRules) -> None:
    def is_harmless(item: int, code: float) -> bool:
        """Return whether the model ignores the item's numeric values, or was trained on values of this magnitude."""
        quantiles = vocabulary.quantiles[(vocabulary.items == item) & vocabulary.is_numeric]
        return not len(quantiles) or (quantiles / code >= 0.5).any()

    counts = quality_checks.sum_item_counts(quality_checks.count_rows(aligned))
    if sentinel := quality_checks.find_sentinel_value(counts, rules.true_values, is_harmless):
        item, code = sentinel
        name = aligned.items["name"][int(np.argmax(aligned.item_ids == item))].as_py()
        raise InputError(
            f"events: {quality_checks.describe_sentinel(name, code)}; "
            f"pass missing_codes=[{code:g}] if it is, or true_values=[{code:g}] if it was measured"
        )


def as_records(aligned: AlignedEvents, vocabulary: Vocabulary) -> np.ndarray:
    records = np.zeros(len(aligned.stay), RECORD)
    records["available"] = aligned.available
    records["charted"] = aligned.charted
    records["token"] = vocabulary.find_tokens(aligned.item_ids[aligned.item], aligned.values.text_id[aligned.value])
    records["value"] = as_float32(aligned.values.number[aligned.value])
    records["flags"] = aligned.flags
    if aligned.event_id is not None and aligned.version is not None:
        records["event_id"] = aligned.event_id
        records["digest"] = aligned.version & DIGEST_MASK
    return records


def concatenate_records(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate as bytes. `np.concatenate` compares the fields of every part, which is slower than the copy."""
    return np.frombuffer(b"".join(part.tobytes() for part in parts), RECORD)


def get_sort_keys(records: np.ndarray, stay: np.ndarray, vocabulary: Vocabulary) -> SortKeys:
    item_rank, _ = compute_dense_ranks(vocabulary.items[records["token"]])
    text = vocabulary.texts[records["token"]]
    content = np.where(text != NO_TEXT, text, records["value"].astype(np.float64).view(np.int64))
    return SortKeys(stay, np.maximum(records["available"], 0), item_rank, records["charted"].copy(), content)


def encode_records(records: np.ndarray, vocabulary: Vocabulary) -> EncodedEvents:
    token = records["token"].copy()
    value = records["value"].copy()
    bins = compute_value_bins(value, token, vocabulary.edges)
    return EncodedEvents(to_hour_bucket(records["available"]), token, bins, value)


class ResolvedEvents(NamedTuple):
    """The records that at least one prediction reads, with the times from `resolve_corrections`."""

    records: np.ndarray
    stay: np.ndarray
    times: VersionTimes

    @classmethod
    def from_records(cls, records: np.ndarray, stay: np.ndarray) -> ResolvedEvents:
        # A version consists of a time and a digest. To save memory a record stores only the digest; derive the time.
        recorded = np.where(records["flags"] & HAS_STORE_TIME, records["available"], records["charted"])
        version = recorded.astype(np.int64) << DIGEST_BITS | records["digest"]
        records = records.copy()
        records["available"] = np.maximum(records["available"], 0)
        columns = {name: records[name] for name in RECORD.names or ()}
        status, effective_at, superseded_at = resolve_corrections(stay, columns | {"version": version})
        is_read = (status == RowStatus.KEPT) & (records["flags"] & IS_INPUT != 0)
        records = records[is_read]
        times = VersionTimes(records["available"], effective_at[is_read], superseded_at[is_read])
        return cls(records, stay[is_read], times)

    def as_of(self, hour: int) -> np.ndarray:
        """Return the records as known at `hour`, with each correction backdated to the event that it supersedes."""
        is_visible = self.times.get_visible_mask(hour)
        records = self.records[is_visible]
        records["available"] = self.times.effective_at[is_visible]
        return records

    def to_encoded(self, vocabulary: Vocabulary) -> EncodedEvents:
        """Encode the events in dataset order: by stay, then by availability time."""
        keys = get_sort_keys(self.records, self.stay, vocabulary)
        order = keys.argsort(np.arange(len(self.records)))
        events = encode_records(self.records[order], vocabulary)
        revision_times, _ = self.times.list_revisions()
        if not len(revision_times):
            return events
        _, effective_at, superseded_at = self.times
        rank = keys.compute_backdated_ranks(order, effective_at)
        return events._replace(effective_at=effective_at[order], superseded_at=superseded_at[order], rank=rank)

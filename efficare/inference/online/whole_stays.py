"""Hourly predictions for whole stays that are passed as in-memory tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from efficare.artifacts.bundle import Bundle
from efficare.data import quality_checks
from efficare.data.alignment import AlignedEvents, RawEvents
from efficare.data.collate import BatchStart
from efficare.data.events import compute_last_event_hours
from efficare.data.generic_schema import is_unidentified, parse_event_block
from efficare.data.ids import IdIndex
from efficare.data.row_status import RowStatus
from efficare.data.stays import count_whole_hours
from efficare.inference.batch import compute_prediction_columns
from efficare.inference.forward import compute_hourly_outputs
from efficare.inference.online.inputs import Admissions, InputParser, Table, has_event_ids
from efficare.inference.online.records import (
    ResolvedEvents,
    align_to_vocabulary,
    as_records,
    check_open_stay_lengths,
    get_online_rules,
    raise_for_dropped_rows,
)
from efficare.inference.online.stay_state import split_into_batches
from efficare.io.dialect import Dialect
from efficare.tasks.base import expand_hour_ranges
from efficare.utils.errors import InputError, require


def predict_stays(
    bundle: Bundle, stays_table: Table, events_table: Table, dialect: Dialect, max_hours: int | None = None
) -> pd.DataFrame:
    """Predict each whole hour. As in a build, events outside the stays are ignored, and open stays end at the last one.

    A server passes `max_hours`, which limits the row count of the result and makes incomplete event rows an error.
    """
    parser = InputParser(dialect)
    vocabulary = bundle.vocabulary
    stays = parser.parse_stays(stays_table)
    table = parser.parse_events(events_table)
    raw_events = parse_event_block(IdIndex(pa.array(stays.key, pa.string())), has_event_ids(table), table)
    if max_hours is not None:
        # A stay without events is sent as a row without a time, an item and a value.
        is_blank = (raw_events.status == RowStatus.NO_TIME) & is_unidentified(raw_events.items)[raw_events.item]
        is_blank &= np.asarray(pc.equal(raw_events.value.dictionary_decode(), ""))
        raise_for_dropped_rows(replace(raw_events, status=np.where(is_blank, RowStatus.KEPT, raw_events.status)))
    aligned = align_input_events(bundle, stays, raw_events, dialect)
    has_no_match = len(events_table) and not len(aligned.stay)
    require(not has_no_match, "events: none falls within a stay; check stay_id, time and name")
    resolved = ResolvedEvents.from_records(as_records(aligned, vocabulary), aligned.stay)
    events = resolved.to_encoded(vocabulary)
    event_offsets = np.cumsum([0, *np.bincount(resolved.stay, minlength=len(stays.key))])
    last_event_hours = compute_last_event_hours(events.hour, event_offsets)
    hours = count_whole_hours(np.where(np.isnan(stays.hours), last_event_hours, stays.hours))
    if max_hours is not None and hours.sum() > max_hours:
        raise InputError(
            f"the request covers {hours.sum():,} hours, over the limit of {max_hours:,}; "
            "send fewer stays, or check admitted_at, discharged_at and time"
        )

    outputs = [np.empty((0, bundle.heads.width), np.float32)]
    for indices in split_into_batches(hours):
        start = BatchStart.from_demographics(stays.demographics[indices])
        stay_events = [events.take(slice(event_offsets[stay], event_offsets[stay + 1])) for stay in indices]
        outputs.append(compute_hourly_outputs(bundle.network, vocabulary, start, stay_events, hours[indices]))
    stay, hour = expand_hour_ranges(1, hours)
    columns = {"stay_id": pd.Series(stays.stay_id).array[stay], "hour": hour.astype(np.int32)}
    predictions = pd.DataFrame(columns | compute_prediction_columns(bundle, np.concatenate(outputs)))
    predictions.attrs["unknown_share"] = float(np.count_nonzero(events.token < 0) / max(1, len(events.token)))
    statuses, row_counts = np.unique(aligned.status[aligned.status != RowStatus.KEPT], return_counts=True)
    reasons = [RowStatus(status).name.lower() for status in statuses.tolist()]
    predictions.attrs["dropped_rows"] = dict(zip(reasons, row_counts.tolist(), strict=True))
    return predictions


def align_input_events(bundle: Bundle, stays: Admissions, raw_events: RawEvents, dialect: Dialect) -> AlignedEvents:
    """Align the events, and realign if items that had times of day in training have only dates in these tables."""
    check_open_stay_lengths(raw_events, stays.admitted, stays.hours)
    rules = get_online_rules(bundle, dialect)
    aligned = align_to_vocabulary(bundle.vocabulary, raw_events, stays.admitted, stays.hours, rules)
    counts = quality_checks.count_rows(aligned, with_values=False)
    detected_items = quality_checks.find_date_only_items(counts, aligned.item_ids, aligned.items["source"])
    date_only_items = {*rules.date_only_items, *detected_items}
    if len(date_only_items) == len(rules.date_only_items):
        return aligned
    rules = replace(rules, date_only_items=tuple(date_only_items))
    return align_to_vocabulary(bundle.vocabulary, raw_events, stays.admitted, stays.hours, rules)

"""Scores ongoing stays hour by hour, with the same results as batch prediction on the same events."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import merge_demographics
from efficare.data.events import HOUR_MICROSECONDS, MAX_STAY_HOURS
from efficare.data.generic_schema import parse_event_block
from efficare.data.ids import IdIndex
from efficare.data.row_status import RowStatus
from efficare.data.stays import count_whole_hours
from efficare.inference.attribution.gradients import Explainer, select_target
from efficare.inference.attribution.tables import build_attribution_table, summarize_attribution
from efficare.inference.batch import compute_prediction_columns
from efficare.inference.online import state_file
from efficare.inference.online.inputs import InputParser, Table, TimestampLike, has_event_ids, raise_for_invalid_rows
from efficare.inference.online.records import (
    align_to_vocabulary,
    as_records,
    check_open_stay_lengths,
    get_online_rules,
    raise_for_dropped_rows,
)
from efficare.inference.online.stay_state import StayState, advance_states, split_into_batches
from efficare.io.dialect import Dialect
from efficare.io.text import parse_ids
from efficare.utils.errors import InputError, require

OUTSIDE_STAY_STATUSES = (RowStatus.CHARTED_OUTSIDE_THE_STAY, RowStatus.AVAILABLE_ONLY_AFTER_THE_STAY)


class Scorer:
    """An incremental scorer of admitted stays. A rejected call leaves it unchanged. It is not thread-safe."""

    def __init__(self, bundle: Bundle, dialect: Dialect) -> None:
        self.bundle = bundle
        self.parser = InputParser(dialect)
        self.stay_states: dict[str, StayState] = {}

    def admit(self, stays: Table) -> None:
        """Add or update stays. An existing stay keeps its events, and any field that the table leaves empty."""
        # The parser is stateful, so use a copy until validation has passed.
        parser = replace(self.parser)
        admissions = parser.parse_stays(stays)
        admission_changed = [
            key in self.stay_states and self.stay_states[key].admitted != time
            for key, time in zip(admissions.key, admissions.admitted, strict=True)
        ]
        message = "admitted_at has changed; discharge the stay, admit it, and add its events again"
        raise_for_invalid_rows("stays", np.array(admission_changed), message)
        self.parser = parser
        for key, stay_id, admitted, hours, demographics in zip(*admissions, strict=True):
            state = self.stay_states.setdefault(key, StayState(stay_id, int(admitted), float(hours), demographics))
            if not np.isnan(hours):
                state.hours = float(hours)
            demographics = merge_demographics(state.initial_demographics, demographics)
            if not np.array_equal(state.initial_demographics, demographics):
                state.initial_demographics = demographics
                state.reset_state()

    def add(self, events: Table) -> int:
        """Add events in any order. Return the count of rows outside their stay, which are ignored as in a batch."""
        if not len(events):
            return 0
        parser = replace(self.parser)
        table = parser.parse_events(events)
        keys = [key for key in table["stay_id"].dictionary.unique().to_pylist() if key in self.stay_states]
        states = [self.stay_states[key] for key in keys]
        raw_events = parse_event_block(IdIndex(pa.array(keys, pa.string())), has_event_ids(table), table)
        raise_for_dropped_rows(raw_events)
        admitted = np.array([state.admitted for state in states])
        check_open_stay_lengths(raw_events, admitted, np.array([state.hours for state in states]))
        # The discharge time may still be corrected, so events after it are stored. No scored hour reads them.
        open_lengths = np.full(len(states), np.nan)
        rules = get_online_rules(self.bundle, parser.dialect)
        aligned = align_to_vocabulary(self.bundle.vocabulary, raw_events, admitted, open_lengths, rules)
        self.parser = parser

        order = np.argsort(aligned.stay, kind="stable")
        records = as_records(aligned, self.bundle.vocabulary)[order]
        records_by_stay = np.split(records, np.searchsorted(aligned.stay[order], np.arange(1, len(states))))
        for state, stay_records in zip(states, records_by_stay, strict=True):
            if len(stay_records):
                state.add(stay_records, aligned.event_id is not None)
        return int(np.isin(aligned.status, OUTSIDE_STAY_STATUSES).sum())

    def score(self, now: TimestampLike) -> pd.DataFrame:
        """Return one row per stay, for its last whole hour. A stay in its first hour has NaN predictions."""
        parser = replace(self.parser)
        states = list(self.stay_states.values())
        elapsed = parser.parse_timestamp(now) - np.array([state.admitted for state in states], np.int64)
        lengths = np.array([state.hours for state in states], float)
        over_limit = np.flatnonzero(np.isnan(lengths) & (elapsed > MAX_STAY_HOURS * HOUR_MICROSECONDS))
        if len(over_limit):
            raise InputError(
                f"now is over the limit of {MAX_STAY_HOURS:,} hours after the admission of {len(over_limit):,} of "
                f"{len(states):,} stays, first of stay {over_limit[0] + 1} in admission order; check both years"
            )
        self.parser = parser
        hour = np.minimum(elapsed.clip(0) // HOUR_MICROSECONDS, count_whole_hours(np.fmin(lengths, MAX_STAY_HOURS)))
        for state, target_hour in zip(states, hour.tolist(), strict=True):
            state.reported_hour = target_hour
            if not state.can_advance_to(target_hour):
                state.reset_state()
        for indices in split_into_batches(hour - [state.scored_hours for state in states]):
            advance_states(self.bundle, [states[index] for index in indices], hour[indices])
        not_scored = np.full(self.bundle.heads.width, np.nan, np.float32)
        outputs = np.array([not_scored if state.outputs is None else state.outputs for state in states], np.float32)
        keys = {"stay_id": [state.stay_id for state in states], "hour": hour.astype(np.int32)}
        predictions = compute_prediction_columns(self.bundle, outputs.reshape(-1, len(not_scored)))
        idle_hours = np.fromiter(map(StayState.get_hours_since_last_event, states, elapsed / 1e6, strict=True), float)
        monitors = {"unknown_share": [state.unknown_fraction for state in states], "hours_since_last_event": idle_hours}
        return pd.DataFrame(keys | predictions | monitors)

    def explain(
        self, stay_id: object, task: str | None = None, phenotype: str | None = None, hour: int | None = None
    ) -> pd.DataFrame:
        """Return the attributions of a stay's latest score. `attrs` has the logit and the completeness error."""
        state = self.stay_states[self.get_stay_key(stay_id)]
        vocabulary = self.bundle.vocabulary
        hour = state.reported_hour if hour is None else hour
        require(1 <= hour <= state.reported_hour, "the stay has not been scored at that hour; call score() first")
        events = state.log.resolve_events().to_encoded(vocabulary)
        explainer = Explainer(self.bundle, select_target(self.bundle, task, phenotype))
        attribution = explainer.explain(state.initial_demographics, events, hour)
        rows = build_attribution_table(vocabulary, events, attribution).to_pandas()
        rows.insert(0, "stay_id", state.stay_id)
        rows.attrs = summarize_attribution(attribution, hour)
        return rows

    def discharge(self, stay_id: object) -> None:
        """Remove the stay and its events."""
        del self.stay_states[self.get_stay_key(stay_id)]

    def get_stay_key(self, stay_id: object) -> str:
        key = parse_ids(pa.array([stay_id]))[0].as_py()
        require(key in self.stay_states, "stay_id is not admitted")
        return key

    def save(self, path: str | Path) -> None:
        """Write the state to `path` atomically. The file contains patient data."""
        state_file.write_state(Path(path), self.bundle, self.parser, self.stay_states)

"""Formats attributions as two human-readable tables: one row per event, and one row per stay."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from efficare.data.bins import NO_BIN
from efficare.data.collate import AGE_MEAN, AGE_STD, BODY_MEASURE_STATISTICS, encode_demographics
from efficare.data.dataset import Dataset
from efficare.data.encoded import NO_EVENTS, EncodedEvents
from efficare.data.reading import read_row_groups
from efficare.data.stays import Stays
from efficare.data.vocabulary import Vocabulary
from efficare.inference.attribution.gradients import DEMOGRAPHIC_NAMES, Attribution, Explainer

DEMOGRAPHICS_SOURCE = "demographics"
EVENT_SCHEMA = pa.schema(
    {
        "hour": pa.int32(),
        **dict.fromkeys(("source", "name", "value"), pa.string()),
        "bin": pa.int8(),
        "attribution": pa.float64(),
        "token": pa.int32(),
    }
)


def build_attribution_table(
    vocabulary: Vocabulary, events: EncodedEvents, attribution: Attribution, charted: pa.Array | None = None
) -> pa.Table:
    """Build one row per demographic and event. `charted` has the value texts; it defaults to encoded values."""
    input_events = events.take(attribution.event_indices).backdate_corrections()
    input_texts = None if charted is None else charted.take(attribution.event_indices)
    descriptions = describe_events(vocabulary, input_events, input_texts)
    bins = pa.array(input_events.bin, mask=input_events.bin == NO_BIN)
    columns = [input_events.hour, *descriptions.columns, bins, attribution.event_attributions, input_events.token]
    event_rows = pa.table(columns, names=EVENT_SCHEMA.names).cast(EVENT_SCHEMA)
    return pa.concat_tables([build_demographic_rows(attribution), event_rows])


def describe_events(vocabulary: Vocabulary, events: EncodedEvents, charted: pa.Array | None) -> pa.Table:
    """Return the source, name and value of in-vocabulary events. Numeric values include their unit."""
    tokens = vocabulary.table.select(["source", "name", "unit", "text_value"]).take(events.token)
    if charted is None:
        charted = pc.coalesce(pa.array(events.value, from_pandas=True).cast(pa.string()), tokens["text_value"])
    with_unit = pc.utf8_rtrim_whitespace(pc.binary_join_element_wise(charted, tokens["unit"].fill_null(""), " "))
    value = pc.if_else(~np.isnan(events.value), with_unit, charted)
    return tokens.select(["source", "name"]).append_column("value", value)


def build_demographic_rows(attribution: Attribution) -> pa.Table:
    age, female, *body = attribution.demographics[::2]
    is_present = attribution.demographics[1::2]
    weight, height = body * BODY_MEASURE_STATISTICS[:, 3] + BODY_MEASURE_STATISTICS[:, 2]
    values = [f"{age * AGE_STD + AGE_MEAN:.0f} years", "F" if female else "M", f"{weight:.1f} kg", f"{height:.0f} cm"]
    entries = zip(DEMOGRAPHIC_NAMES, values, attribution.demographic_attributions, strict=True)
    rows = [
        {"hour": 0, "source": DEMOGRAPHICS_SOURCE, "name": name, "value": value, "attribution": contribution}
        for name, value, contribution in compress(entries, is_present)
    ]
    return pa.Table.from_pylist(rows, EVENT_SCHEMA)


def summarize_attribution(attribution: Attribution, hour: int) -> dict[str, object]:
    return {
        "hour": hour,
        "logit": attribution.logit,
        "baseline_logit": attribution.baseline_logit,
        "completeness_error": attribution.completeness_error,
        "complete": attribution.is_complete(),
    }


def read_events_with_values(dataset: Dataset, vocabulary: Vocabulary, stays: Stays) -> tuple[EncodedEvents, pa.Array]:
    """Return all encoded events of `stays`, and each event's charted value as text."""
    parts = [(part, np.isin(part["stay"], stays.stay)) for part in read_row_groups(dataset, vocabulary, stays)]
    if not parts:
        return NO_EVENTS, pa.array([], pa.string())
    events = {name: np.concatenate([part[name][mask] for part, mask in parts]) for name in parts[0][0]}
    texts = dataset.read_texts(np.unique(events["text"]))
    text = texts["text_value"].combine_chunks().take(pc.index_in(events["text"], texts["text"].combine_chunks()))
    return vocabulary.encode(events), pc.coalesce(pa.array(events["value"], from_pandas=True).cast(pa.string()), text)


def explain_stays(
    explainer: Explainer,
    dataset: Dataset,
    table: pa.Table,
    hours: Sequence[int] | np.ndarray,
    on_progress: Callable[[int], None] = lambda event_count: None,
) -> tuple[pa.Table, pa.Table]:
    """Return the event and stay tables for the stays in `table`, each explained at its entry in `hours`.

    All their events are loaded into memory. `on_progress` receives the count of completed events.
    """
    vocabulary = explainer.bundle.vocabulary
    stays = Stays.from_table(table)
    encoded, charted_values = read_events_with_values(dataset, vocabulary, stays)
    event_offsets = np.concatenate([[0], np.cumsum(stays.events)])
    event_tables = []
    summaries = []

    def report_stay_progress(stay: slice, fraction: float) -> None:
        on_progress(int(stay.start + fraction * (stay.stop - stay.start)))

    for stay, (demographics, hour) in enumerate(zip(encode_demographics(stays.age, stays.female), hours, strict=True)):
        stay_slice = slice(event_offsets[stay], event_offsets[stay + 1])
        events = encoded.take(stay_slice)
        attribution = explainer.explain(demographics, events, int(hour), partial(report_stay_progress, stay_slice))
        event_tables.append(build_attribution_table(vocabulary, events, attribution, charted_values[stay_slice]))
        summaries.append(summarize_attribution(attribution, int(hour)))
    stay_ids = table["stay_id"].take(np.repeat(np.arange(len(event_tables)), list(map(len, event_tables))))
    event_table = pa.concat_tables(event_tables).add_column(0, "stay_id", stay_ids)
    return event_table, pa.Table.from_pylist(summaries).add_column(0, "stay_id", table["stay_id"])

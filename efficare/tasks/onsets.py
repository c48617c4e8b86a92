"""Resolve an onset task, from a file of onsets or from the dataset's events that meet a condition."""

import difflib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from efficare.data.dataset import Dataset
from efficare.data.events import EPSILON_HOURS, NEVER, parse_values
from efficare.data.selection import normalize_names
from efficare.data.similarity import compute_name_similarity, tokenize_name
from efficare.io.text import normalize_units
from efficare.tasks.base import TaskSpec
from efficare.tasks.config import TaskDefinition
from efficare.tasks.label_files import LabelFile
from efficare.tasks.stored import TaskData
from efficare.tasks.types import Binary
from efficare.utils.errors import InputError, require
from efficare.utils.workers import get_cpu_count, map_with_progress

MIN_VARIANT_SIMILARITY = 0.6
MAX_VARIANTS_LISTED = 10


def expand_to_stays(hours: pd.Series, dataset: Dataset) -> np.ndarray:
    """Return an array that is indexed by `stay`, and is infinite for the stays that `hours` lacks."""
    return hours.reindex(range(dataset.get_stay_arrays("all").stay.max() + 1), fill_value=np.inf).to_numpy(float)


def build_onset_spec(name: str, definition: TaskDefinition) -> TaskSpec:
    clauses = [" or ".join(definition.event or ["onsets"])]
    for flag in ("above", "below", "equals", "source", "unit"):
        if (value := getattr(definition, flag)) is not None:
            clauses.append(f"{flag} {' or '.join(value) if isinstance(value, tuple) else value}")
    return TaskSpec(
        name=name,
        kind=Binary(),
        title=f"{name} within {definition.horizon} hours",
        timing="hourly",
        outcome="onset",
        horizon=definition.horizon,
        definition=f"{' '.join(clauses)}, within {definition.horizon} hours",
    )


def resolve_onset_file(name: str, file: LabelFile, definition: TaskDefinition, dataset: Dataset) -> TaskData:
    file.rows = file.rows.sort_values("hour")
    file.skip_rows(file.rows.stay_index.duplicated(), "after the first onset of their stay")
    stays = dataset.get_stay_arrays("all")
    hour = file.rows.hour.to_numpy()
    notes = []
    if count := np.count_nonzero(hour <= 0):
        notes.append(f"Onsets at or before admission, whose stays have no samples: {count:,}")
    if count := np.count_nonzero(hour > stays.hours[file.rows.stay_index] + EPSILON_HOURS):
        notes.append(f"Onsets after the end of the stay, which count within the horizon: {count:,}")
    arrays = {"onset": expand_to_stays(pd.Series(hour, stays.stay[file.rows.stay_index]), dataset)}
    return TaskData("onsets", build_onset_spec(name, definition), arrays, file.skipped, notes)


def resolve_event_onsets(name: str, definition: TaskDefinition, dataset: Dataset) -> TaskData:
    """Resolve --event. A stay's onset is the time when a value that meets the condition became available."""
    items = select_items(dataset, definition)
    events = find_qualifying_events(dataset, definition, items["item"].to_numpy())
    # All versions of an event have the same `counts_from`. The event counts if its final version qualifies, and its
    # onset is then the time of the first qualifying version.
    is_confirmed = (events.replaced == NEVER).groupby([events.stay, events.counts_from]).transform("any")
    names = " or ".join(definition.event or ())
    require(is_confirmed.any(), f"no value of {names} in {dataset.path} meets the condition; check it and its unit")
    onset, first_visible = (rows.groupby("stay").available.min() / 3600 for rows in (events[is_confirmed], events))
    arrays = {"onset": expand_to_stays(onset, dataset)}
    if not first_visible.equals(onset):  # a qualifying value was an input before it was corrected
        arrays["first_visible"] = expand_to_stays(first_visible, dataset)

    notes = [f"Matched: {'; '.join(map(format_item, items.itertuples()))}."]
    if variants := list_variants(dataset, items):
        notes.append(f"Similar items that were not matched: {'; '.join(variants[:MAX_VARIANTS_LISTED])}.")
    first_events = events[is_confirmed].sort_values("available").drop_duplicates("stay")
    if (delay := (first_events.available - first_events.charted.clip(lower=0)).median() / 3600) >= 1:
        delay_text = f"a median of {delay:.1f} hours after its chart time"
        notes.append(f"An onset is when the value became available: {delay_text}.")
    return TaskData("onsets", build_onset_spec(name, definition), arrays, notes=notes)


def find_qualifying_events(dataset: Dataset, definition: TaskDefinition, items: np.ndarray) -> pd.DataFrame:
    """Return the events of `items` that meet the condition, keeping only the first uncorrected one per stay."""
    correction_columns = ["counts_from", "replaced"] if dataset.has_corrections else []
    columns = ["stay", "available", "charted", "item", "text", "value", *correction_columns]
    expected = parse_values(pa.array([definition.equals], pa.string()), limits_and_pairs=False)
    expected_text = expected.text[0].as_py()

    def scan_row_group(group: int) -> pd.DataFrame:
        events = dataset.read_row_group(group, columns)
        is_match = np.isin(events["item"], items)
        if definition.above is not None:
            is_match &= events["value"] > definition.above
        elif definition.below is not None:
            is_match &= events["value"] < definition.below
        elif definition.equals is not None and expected_text is None:
            is_match &= events["value"] == expected.number[0]
        rows = pd.DataFrame({name: column[is_match] for name, column in events.items()})
        if not correction_columns:
            rows = rows.assign(counts_from=rows.available, replaced=NEVER)
        return rows[~rows.duplicated(["stay", "text", "replaced"]) | (rows.counts_from != rows.available)]

    parts = list(map_with_progress("Reading events", scan_row_group, dataset.row_groups, get_cpu_count()))
    events = pd.concat(parts, ignore_index=True)
    if expected_text is None:
        return events
    texts = dataset.read_texts(events.text.unique()).to_pandas()
    is_equal = normalize_names(texts.text_value) == normalize_names([expected_text])[0]
    return events[events.text.isin(texts.text[is_equal])]


def select_items(dataset: Dataset, definition: TaskDefinition) -> pd.DataFrame:
    """Return the --event items. Raise if a name matches several sources or units that --source or --unit omit."""
    items = dataset.items.to_pandas().fillna({"unit": ""})
    items["normalized_unit"] = normalize_units(pa.array(items.unit, pa.string())).to_pylist()
    names, keys = normalize_names(items.name), normalize_names(items.key.fillna(""))
    has_threshold = definition.above is not None or definition.below is not None
    selections = []
    for event in definition.event or ():
        (normalized,) = normalize_names([event])
        matches = items[(names == normalized) | (keys == normalized)]
        if not len(matches):
            # Suggest only names from the vocabulary: a rarer name may be free text that identifies a patient.
            vocabulary_names = {name.casefold(): name for name in dataset.read_vocabulary().table["name"].to_pylist()}
            close_matches = difflib.get_close_matches(normalized, vocabulary_names, cutoff=0)
            closest = "; ".join(vocabulary_names[name] for name in close_matches)
            raise InputError(f"{dataset.path} has no item {event}; the closest are: {closest}")
        sources = ", ".join(sorted(set(matches.source)))
        if definition.source:
            matches = matches[matches.source.isin(normalize_names(definition.source))]
            requested = " ".join(definition.source)
            require(len(matches), f"{event} is not in --source {requested}; its sources are: {sources}")
        else:
            require(matches.source.nunique() < 2, f"{event} has several sources ({sources}); list some in --source")
        units = ", ".join(unit or '""' for unit in sorted(set(matches.unit)))
        if definition.unit:
            matches = matches[matches.normalized_unit.isin(normalize_units(pa.array(definition.unit)).to_pylist())]
            require(len(matches), f"{event} is not charted in {' or '.join(definition.unit)}; its units are: {units}")
        elif has_threshold:
            require(matches.normalized_unit.nunique() < 2, f"{event} has several units ({units}); pass one as --unit")
        selections.append(matches)
    selected = pd.concat(selections).drop_duplicates("item")
    # Items without a unit are common in MIMIC and eICU. One that is named explicitly is assumed to be compatible.
    units = ", ".join(sorted(set(selected.unit) - {""}))
    if has_threshold and not definition.unit and len(set(selected.normalized_unit) - {""}) > 1:
        raise InputError(f"one threshold cannot apply to several units ({units}); list the equivalent ones in --unit")
    return selected


def list_variants(dataset: Dataset, selected: pd.DataFrame) -> list[str]:
    """Return the vocabulary's other items with a name similar to a selected one, the most similar first."""
    items = dataset.read_vocabulary().table.select(["item", "source", "name", "unit"]).to_pandas()
    candidates = items[~items["item"].isin(selected["item"])].drop_duplicates("item").fillna({"unit": ""})
    selected_words = list(filter(None, map(tokenize_name, selected.name.unique())))
    scores = [
        max((compute_name_similarity(words, other) for other in selected_words if words), default=0)
        for words in map(tokenize_name, candidates.name)
    ]
    similarity = pd.Series(scores, candidates.index, float)
    similar = similarity[similarity >= MIN_VARIANT_SIMILARITY].sort_values(ascending=False, kind="stable")
    return list(map(format_item, candidates.loc[similar.index].itertuples()))


def format_item(item: Any) -> str:
    return f"{item.name} ({item.source}{item.unit and f', {item.unit}'})"

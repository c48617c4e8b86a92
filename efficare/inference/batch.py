"""Batch prediction, with one output row for each stay and whole hour."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from efficare.artifacts.bundle import Bundle
from efficare.data.collate import BatchStart
from efficare.data.encoded import EncodedEvents
from efficare.data.stays import Stays
from efficare.distributed import SINGLE_PROCESS, ProcessGroup
from efficare.inference.config import PredictConfig
from efficare.inference.context import InferenceContext
from efficare.inference.forward import compute_hourly_outputs
from efficare.inference.unknown_items import UnknownEventCounter, require_known_events
from efficare.io.writer import open_table_writer
from efficare.tasks.base import expand_hour_ranges
from efficare.utils.console import log_info

ROWS_PER_GROUP = 1 << 16


def predict_hours(bundle: Bundle, stays: Stays, events: Sequence[EncodedEvents]) -> dict[str, np.ndarray]:
    hours = stays.whole_hours
    outputs = compute_hourly_outputs(bundle.network, bundle.vocabulary, BatchStart.from_stays(stays), events, hours)
    stay, hour = expand_hour_ranges(1, hours)
    return {"stay": stays.stay[stay], "hour": hour.astype(np.int32), **compute_prediction_columns(bundle, outputs)}


def compute_prediction_columns(bundle: Bundle, outputs: np.ndarray) -> dict[str, np.ndarray]:
    predictions = [
        task.kind.to_output_columns(bundle.compute_predictions(task, outputs[:, bundle.heads.get_columns(task)]))
        for task in bundle.tasks
    ]
    return dict(zip(bundle.columns, np.hstack(predictions).T, strict=True))


def predict(config: PredictConfig, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
    context = InferenceContext.open(config, config.split, process_group)
    unknown_events = UnknownEventCounter(context)
    predictions = context.map(partial(predict_hours, context.bundle), [unknown_events.add], process_group)
    if not process_group.is_main_process:
        list(predictions)  # exhausting the iterator sends the results to the main process
        unknown_events.compute_fraction(process_group)
        return
    stay_ids = context.table["stay_id"].combine_chunks()

    def as_table(results: list[dict[str, np.ndarray]]) -> pa.Table:
        columns = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
        return pa.table({"stay_id": stay_ids.take(context.get_stay_indices(columns.pop("stay"))), **columns})

    empty_result = predict_hours(context.bundle, context.stays.take(slice(0)), [])
    options = {"use_dictionary": ["stay_id"], "write_statistics": ["stay_id"], "compression": "none"}
    with open_table_writer(config.out, as_table([empty_result]).schema, **options) as write:
        buffer = [empty_result]
        row_count = 0
        for result in predictions:
            if row_count >= ROWS_PER_GROUP:
                write(as_table(buffer))
                buffer = []
                row_count = 0
            buffer.append(result)
            row_count += len(result["hour"])
        unknown_fraction = unknown_events.compute_fraction(process_group)
        write(as_table(buffer))
        require_known_events(context, unknown_fraction)
    context.log_caveats(unknown_fraction)
    log_info(f"Wrote {context.stays.whole_hours.sum():,} hours of {len(context.stays):,} stays to {config.out}")

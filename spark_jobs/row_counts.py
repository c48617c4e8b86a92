"""Count input rows by status, so that every row is accounted for as either kept or dropped for exactly one reason."""

import msgspec
import numpy as np
import pyarrow as pa

from efficare.data.manifest import RowCounts
from efficare.data.row_status import RowStatus

SCHEMA = pa.schema({"source_index": pa.int64(), "status": pa.int64(), "rows": pa.int64()})
OTHER_COUNTS = {
    RowStatus.COPY: "copied_to_another_stay",
    RowStatus.SECOND_OF_A_PAIR: "split_into_two_numbers",
    RowStatus.PLACEHOLDER_STORE_TIME: "with_a_placeholder_for_a_store_time",
}


def count_row_statuses(source_index: np.ndarray | int, status: np.ndarray) -> pa.Table:
    counts = np.bincount(np.asarray(source_index, np.int64) * len(RowStatus) + status)
    (flat_index,) = np.nonzero(counts)
    return pa.table([flat_index // len(RowStatus), flat_index % len(RowStatus), counts[flat_index]], SCHEMA)


def summarize_row_counts(status_counts: pa.Table, source_names: list[str]) -> dict[str, RowCounts]:
    counts = np.zeros((len(source_names), len(RowStatus)), np.int64)
    source_index, status_code, row_count = (status_counts[name].to_numpy() for name in SCHEMA.names)
    np.add.at(counts, (source_index, status_code), row_count)
    reasons = [status for status in RowStatus if status not in (RowStatus.KEPT, *OTHER_COUNTS)]
    counts_by_table = {
        name: {
            "rows": sum(row[status] for status in (RowStatus.KEPT, *reasons)),
            "kept": row[RowStatus.KEPT],
            "dropped": {status.name.lower(): row[status] for status in reasons if row[status]},
            **{key: row[status] for status, key in OTHER_COUNTS.items()},
        }
        for name, row in zip(source_names, counts.tolist(), strict=True)
    }
    return msgspec.convert(counts_by_table, dict[str, RowCounts])

"""Conversion of Arrow columns to NumPy integer codes, computed once per unique value."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_TIME = np.iinfo(np.int64).min


def fill_to_numpy(integers: pa.Array, fill_value: int) -> np.ndarray:
    """Replace nulls. Without any, this is a view, whereas `fill_null` always copies."""
    return (integers.fill_null(fill_value) if integers.null_count else integers).to_numpy()


def to_microseconds(times: pa.Array) -> np.ndarray:
    return fill_to_numpy(times.cast(pa.int64()), MISSING_TIME)


def find_indices(ids: pa.Array, known_ids: pa.Array) -> np.ndarray:
    """Return the index of each id in `known_ids`, or -1 if it is absent."""
    if pa.types.is_dictionary(ids.type):
        return find_indices(ids.dictionary, known_ids)[ids.indices.to_numpy()]
    return fill_to_numpy(pc.index_in(ids, known_ids, skip_nulls=True), -1)


def factorize_rows(*columns: pa.Array) -> tuple[np.ndarray, list[pa.Array]]:
    """Return an integer code for each row, and the columns of the unique rows that the codes index."""
    encoded = [pc.dictionary_encode(column, null_encoding="encode") for column in columns]
    codes = np.zeros(len(columns[0]), np.int64)
    for column_index, column in enumerate(encoded):
        if len(column.dictionary) > 1:
            codes = codes * len(column.dictionary) + column.indices.to_numpy()
            if column_index:
                codes = pa.array(codes).dictionary_encode().indices.to_numpy().astype(np.int64)
    representative_rows = np.zeros(codes.max(initial=-1) + 1, np.int64)
    representative_rows[codes] = np.arange(len(codes))
    return codes, [column.dictionary.take(column.indices.take(representative_rows)) for column in encoded]

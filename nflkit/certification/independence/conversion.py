"""Conversion of in-memory inputs to the forms that the checks accept."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nflkit.certification.independence.identifiers import is_identifier_column
from nflkit.certification.independence.times import detect_dates, detect_periods
from nflkit.protocols import RawColumn, TableRows

BATCH_SIZE = 256
FLOAT_MANTISSA_BITS = 53


def hash_texts(texts: np.ndarray) -> np.ndarray:
    """Return a float64 hash of each string, which is equal for equal strings in any table."""
    hashes = pd.util.hash_array(np.asarray(texts, object), categorize=False)
    return (hashes >> np.uint64(64 - FLOAT_MANTISSA_BITS)).astype(float)


def convert_inputs(inputs: Any, labels: Any) -> TableRows | Iterator[tuple[Any, Any]]:
    """Convert a DataFrame, array, tensor, sparse matrix or list of examples for `check_independence`."""
    labels = np.asarray(labels)
    if sparse.issparse(inputs):
        return _iterate_batches(inputs.tocsr(), labels)
    if isinstance(inputs, list | tuple | pd.Series):
        inputs = _stack_examples(list(inputs))
    is_mixed_matrix = isinstance(inputs, np.ndarray) and inputs.ndim <= 2 and inputs.dtype.kind not in "biuf"
    if not isinstance(inputs, pd.DataFrame) and not is_mixed_matrix:
        return _iterate_batches(inputs, labels)
    frame = pd.DataFrame(inputs).infer_objects()
    columns = tuple(_convert_series(str(name), series) for name, series in frame.items())
    return TableRows(columns, labels.reshape(len(labels), -1)[:, 0], np.arange(len(frame)))


def _stack_examples(examples: list[Any]) -> np.ndarray:
    """Return a numeric array if the examples form one, and otherwise an array of objects."""
    try:
        is_text = isinstance(examples[0], str)
        array = np.array(examples, object if is_text else None)
    except ValueError:  # the examples differ in shape
        return np.fromiter(examples, object)
    return array if array.dtype.kind in "biuf" else np.array(examples, object)


def _iterate_batches(inputs: Any, labels: np.ndarray) -> Iterator[tuple[Any, Any]]:
    for start in range(0, len(labels), BATCH_SIZE):
        yield inputs[start : start + BATCH_SIZE], labels[start : start + BATCH_SIZE]


def _convert_series(name: str, series: pd.Series) -> RawColumn:
    is_missing = series.isna().to_numpy()
    if pd.api.types.is_datetime64_any_dtype(series):
        return RawColumn(
            name, "date", np.where(is_missing, np.nan, pd.DatetimeIndex(series).as_unit("s").asi8)
        )
    if pd.api.types.is_numeric_dtype(series):
        values = series.to_numpy(float, na_value=np.nan)
        numbers = np.unique(values[np.isfinite(values)])
        is_identifier = is_identifier_column(name, pd.Series(numbers), numbers, int((~is_missing).sum()))
        return RawColumn(name, "identifier" if is_identifier else "number", values, not is_identifier)
    return _convert_texts(name, series, is_missing)


def _convert_texts(name: str, series: pd.Series, is_missing: np.ndarray) -> RawColumn:
    """Return a column of periods, dates, identifiers or categories."""
    codes, texts = pd.factorize(series.astype(object).map(str).to_numpy(object))
    lowercase_texts = pd.Series(texts).str.lower()
    times = detect_periods(name, lowercase_texts, codes[~is_missing])
    if times is None:
        times = detect_dates(pd.Series(texts), codes[~is_missing])
    if times is not None:
        return RawColumn(name, "date", np.where(is_missing, np.nan, times[codes]))
    is_identifier = is_identifier_column(name, lowercase_texts, None, int((~is_missing).sum()))
    values = np.where(is_missing, np.nan, hash_texts(texts)[codes])
    return RawColumn(name, "identifier" if is_identifier else "category", values, not is_identifier)

"""Recognition of the columns that hold the time of observation: dates, periods and years."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nflkit.certification.independence.identifiers import UNIX_TIME_RANGE, split_words
from nflkit.protocols import RawColumn

MIN_PARSED_FRACTION = 0.9
MAX_PERIODS_PER_YEAR = 100
FORMAT_SAMPLE_SIZE = 5
MAX_DATE_LENGTH = 40
# The ranges of 2024, 202403 and 20240331, and of Unix times in seconds and milliseconds.
_CALENDAR_RANGES = [(1900 * scale, 2100 * scale) for scale in (1, 100, 10_000)]
_CALENDAR_RANGES += [(int(UNIX_TIME_RANGE[0] * unit), int(UNIX_TIME_RANGE[1] * unit)) for unit in (1, 1000)]
_PERIOD_PATTERN = r"^(?:fy ?)?(\d{4})(?:[-/ ]?[hqwm]?(\d{1,2}))?$"  # fy2024, 2024-03, 2024q1 or 2024-w09
_YEAR_LAST_PATTERN = r"^([hq]\d)[-/ ]?(\d{4})$"  # q1 2024
_DATE_WORDS = {"date", "datetime", "timestamp"}
_PERIOD_WORDS = {"time", "year", "quarter", "month", "week", "day", "period"}
_TIME_WORDS = _DATE_WORDS | _PERIOD_WORDS | {"yr", "fy", "season", "at", "created", "updated"}
_SEQUENCE_WORDS = {"version", "release", "batch", "wave"}
# These mark a time as an attribute of the subject, as in "birth_date" or "year_built".
_ATTRIBUTE_WORDS = {"birth", "born", "dob", "birthday", "birthdate", "built", "founded", "model", "vintage"}


def is_time_column(column: RawColumn) -> bool:
    """Return whether `column` can be the time of observation. A date of birth cannot."""
    words = split_words(column.name)
    if _ATTRIBUTE_WORDS.intersection(words):
        return False
    if column.kind != "number":
        return column.kind == "date"
    if _DATE_WORDS.intersection(words):
        return True
    if _TIME_WORDS.intersection(words) and _are_calendar_numbers(column.values):
        return True
    # A name such as "time" or "month" also suits a duration or a season, which would not be in file order.
    return " ".join(words) in _PERIOD_WORDS and is_monotonic(column.values)


def is_sequence_name(name: str) -> bool:
    """Return whether `name` suits a value that advances with time, such as "month" or "app_version"."""
    words = split_words(name)
    return " ".join(words) in _PERIOD_WORDS or bool((_DATE_WORDS | _SEQUENCE_WORDS).intersection(words))


def is_monotonic(values: np.ndarray) -> bool:
    """Return whether the finite `values` are sorted in either direction, and are not constant."""
    steps = np.diff(values[np.isfinite(values)])
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _are_calendar_numbers(values: np.ndarray) -> bool:
    """Return whether nearly all finite `values` are in one range of years, dates or Unix times."""
    numbers = values[np.isfinite(values)]
    counts = [np.count_nonzero((low <= numbers) & (numbers < high)) for low, high in _CALENDAR_RANGES]
    return bool(max(counts) > MIN_PARSED_FRACTION * len(numbers))


def parse_periods(texts: pd.Series) -> np.ndarray:
    """Return a number that increases with each lowercase period such as "2024q1", and NaN for other texts."""
    year_first_texts = texts.str.replace(_YEAR_LAST_PATTERN, r"\2\1", regex=True)
    fields = year_first_texts.str.extract(_PERIOD_PATTERN).apply(pd.to_numeric)
    years, periods = fields.to_numpy(float, na_value=np.nan).T
    return years * MAX_PERIODS_PER_YEAR + np.nan_to_num(periods)


def detect_periods(name: str, texts: pd.Series, codes: np.ndarray) -> np.ndarray | None:
    """Return `parse_periods(texts)` if a column holds periods, and otherwise None.

    Args:
        name: Name of the column. Texts of digits alone are periods only under a name such as "year".
        texts: Its distinct lowercase values.
        codes: The index in `texts` of each row that has a value.
    """
    if len(codes) == 0:
        return None
    periods = parse_periods(texts)
    has_time_name = bool(_TIME_WORDS.intersection(split_words(name)))
    is_period = np.isfinite(periods) & (has_time_name | ~texts.str.isdigit().to_numpy(bool))
    has_periods = is_period[codes].mean() >= MIN_PARSED_FRACTION and _are_calendar_numbers(periods[codes])
    return periods if has_periods else None


def detect_dates(texts: pd.Series, codes: np.ndarray) -> np.ndarray | None:
    """Return the Unix time of each of `texts`, or None if the rows with indices `codes` are not dates."""
    for date_format in _guess_date_formats(texts.iloc[codes[:FORMAT_SAMPLE_SIZE]]):
        dates = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
        seconds = (dates - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy()
        is_date = np.isfinite(seconds)
        # A month-first format parses 40% of day-first dates, so the wrong order is rejected.
        if is_date[codes].mean() >= MIN_PARSED_FRACTION:
            return seconds
    return None


def _guess_date_formats(texts: pd.Series) -> list[str]:
    """Return the formats with a year and a month that match any of `texts`, after ISO 8601."""
    formats = []
    with warnings.catch_warnings(action="ignore"):  # pandas warns if a text contradicts `dayfirst`
        for day_first in (False, True):
            formats += [guess_datetime_format(text[:MAX_DATE_LENGTH], dayfirst=day_first) for text in texts]
    date_formats = [text for text in dict.fromkeys(formats) if text and "%Y" in text and text != "%Y"]
    return ["ISO8601", *date_formats] if date_formats else []

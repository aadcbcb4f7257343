"""Parsing of a column's cells as missing values, numbers, dates or categories.

A column stores each distinct text once, so that patterns are matched per distinct value and not per row. Some
texts, such as 1,234 or 01/02/2024, can be read in two ways. Their `Notation` is inferred from the unambiguous
values, and parsing raises if there are none.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pandas as pd

from nflkit.data.names import normalize_text
from nflkit.exceptions import DataError
from nflkit.utils.io import Key

DecimalMark = Literal[".", ","]
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
MISSING_VALUES = {
    "",
    "?",
    ".",
    "-",
    "--",
    "—",
    "–",
    "na",
    "n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
} | _SPREADSHEET_ERRORS
_UNIT_PATTERN = r"^[-+]?[\d.,' ]*\d ?([a-z°μ][a-z/]{0,5}|[ck]?m[23])$"
_TIME_PATTERN = r"\d{1,3}:[0-5]\d(?::[0-5]\d)?"
_NUMBER_FORMATTING_PATTERN = r"[$€£¥% '’+]"
_NUMBER_PATTERNS = {
    decimal: rf"-?(?:(?:[1-9]\d{{0,2}}(?:\{separator}\d{{2,3}})*\{separator}\d{{3}}|\d+)"
    rf"(?:\{decimal}\d*)?|\{decimal}\d+)(?:e-?\d+)?"
    for decimal, separator in (".,", ",.")
}
_YEAR_LAST_DATE_PATTERN = r"(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(?:\d{4}|\d{2})\b"
_MONTH_NAME_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = (
    rf"(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}|{_YEAR_LAST_DATE_PATTERN}"
    rf"|\d{{1,2}}[-. ]+{_MONTH_NAME_PATTERN}[-, ]+\d{{2,4}}"
    rf"|{_MONTH_NAME_PATTERN} \d{{1,2}},? \d{{4}})(?:,?[t ]\d{{1,2}}:\d\d.*)?"
)


@dataclass(frozen=True)
class Notation:
    """The decimal mark and date order that disambiguate values such as 1,234 or 01/02/2024."""

    decimal: Annotated[DecimalMark | None, Key("decimal")] = None
    day_first: Annotated[bool | None, Key("day_first")] = None

    def fill_missing(self, other: "Notation") -> "Notation":
        return Notation(
            self.decimal or other.decimal, other.day_first if self.day_first is None else self.day_first
        )


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column.

    Row `i` has the normalized text `texts[codes[i]]`, whose first occurrence in the file is
    `raw_texts[codes[i]]`. All other arrays have one element per element of `texts`.
    """

    name: str
    codes: np.ndarray
    texts: pd.Series
    raw_texts: np.ndarray

    @classmethod
    def from_cells(cls, name: str, cells: np.ndarray) -> "Column":
        codes, raw_texts = pd.factorize(cells)
        normalized_codes, texts = pd.factorize(np.array(list(map(normalize_text, raw_texts)), dtype=object))
        first_indices = np.unique(normalized_codes, return_index=True)[1]
        return cls(
            name, normalized_codes[codes], pd.Series(texts, dtype="string[pyarrow]"), raw_texts[first_indices]
        )

    @cached_property
    def missing(self) -> np.ndarray:
        return self.texts.isin(MISSING_VALUES).to_numpy(bool)

    @cached_property
    def _has_only_plain_numbers(self) -> bool:
        """Whether all values are unformatted numbers or missing. This common case skips other patterns."""
        return bool((self.texts.str.fullmatch(r"-?\d+(?:\.\d+)?").to_numpy(bool) | self.missing).all())

    @cached_property
    def _numeric_texts(self) -> pd.Series:
        """The texts without currency signs or a common unit, with a leading minus, and times in seconds."""
        if self._has_only_plain_numbers:
            return self.texts
        texts = self.texts.copy()
        has_unit = texts.str.fullmatch(_UNIT_PATTERN)
        if has_unit.any():
            units = texts[has_unit].str.replace(_UNIT_PATTERN, r"\1", regex=True).unique()
            if len(units) == 1:
                texts = texts.str.removesuffix(units[0])
        is_time = texts.str.fullmatch(_TIME_PATTERN)
        texts[is_time] = [str(_convert_time_to_seconds(time)) for time in texts[is_time]]
        texts = texts.str.replace(_NUMBER_FORMATTING_PATTERN, "", regex=True)
        return texts.str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)

    @cached_property
    def _matches_by_decimal_mark(self) -> dict[str, np.ndarray]:
        """For "." and ",", whether each text is a number with that decimal mark."""
        return {
            mark: self._numeric_texts.str.fullmatch(pattern).to_numpy(bool)
            for mark, pattern in _NUMBER_PATTERNS.items()
        }

    @property
    def is_number(self) -> np.ndarray:
        return self._matches_by_decimal_mark["."] | self._matches_by_decimal_mark[","]

    @cached_property
    def is_date(self) -> np.ndarray:
        return (
            np.zeros(len(self.texts), bool)
            if self._has_only_plain_numbers
            else self.texts.str.fullmatch(_DATE_PATTERN).to_numpy(bool)
        )

    @cached_property
    def _leading_date_fields(self) -> np.ndarray:
        """The first two fields of the dates that end with the year, of shape `(2, date_count)`."""
        matches = (re.match(_YEAR_LAST_DATE_PATTERN, text) for text in self.texts[self.is_date])
        return np.array([match.groups() for match in matches if match], int).reshape(-1, 2).T

    @cached_property
    def notation(self) -> Notation:
        """The notation inferred from the unambiguous values."""
        decimal: DecimalMark | None = None
        if self.is_number.mean() >= 0.5:
            point_count = self._matches_by_decimal_mark["."].sum()
            comma_count = self._matches_by_decimal_mark[","].sum()
            if point_count != comma_count:
                decimal = "." if point_count > comma_count else ","
        day_first, month_first = (bool((numbers > 12).any()) for numbers in self._leading_date_fields)
        return Notation(decimal, None if day_first == month_first else day_first)

    def parse_numbers(self, decimal: DecimalMark | None) -> np.ndarray:
        """Return the value of each of `texts`, or NaN if it is not a finite number."""
        if decimal is None:
            self._check_commas_are_unambiguous()
        values = np.full(len(self.texts), np.nan)
        preferred_mark = decimal or "."
        for mark, matches in self._matches_by_decimal_mark.items():
            if mark != preferred_mark:
                matches = matches & ~self._matches_by_decimal_mark[preferred_mark]
            if matches.any():
                thousands_separator = "," if mark == "." else "."
                digits = self._numeric_texts[matches].str.replace(thousands_separator, "")
                digits = digits.str.replace(",", ".")
                values[matches] = digits.to_numpy(object).astype(float)
        is_percentage = self.texts.str.endswith("%").to_numpy(bool)
        values /= np.where(is_percentage, 100, 1)
        return np.where(np.isfinite(values), values, np.nan)

    def _check_commas_are_unambiguous(self) -> None:
        has_comma = self._numeric_texts.str.contains(",").to_numpy(bool)
        is_ambiguous = has_comma & self._matches_by_decimal_mark["."]
        if is_ambiguous.any():
            raise DataError(
                f"In column {self.name!r}, the comma in {self.texts[is_ambiguous].iloc[0]!r} may separate "
                "decimals or thousands. Set the decimal mark with --data.decimal=',' or --data.decimal='.'"
            )

    def parse_dates(self, day_first: bool | None) -> pd.DatetimeIndex:
        """Return the UTC timestamp of each of `texts`, or NaT if it is not a date."""
        if (self._leading_date_fields > 12).any(1).all():
            raise DataError(
                f"Column {self.name!r} has dates with the day first, and dates with the month first. Use "
                "one date format."
            )
        if day_first is None and np.not_equal(*self._leading_date_fields).any():
            example = next(text for text in self.texts if re.match(_YEAR_LAST_DATE_PATTERN, text))
            raise DataError(
                f"In column {self.name!r}, dates such as {example!r} may begin with the day or the month. "
                "Set --data.day_first=true or --data.day_first=false."
            )
        texts = self.texts.str.upper()
        is_year_first = self.texts.str.match(r"\d{4}").to_numpy(bool)
        year_first_dates = _convert_to_dates(texts.where(is_year_first & self.is_date), day_first=False)
        other_dates = _convert_to_dates(texts.where(~is_year_first & self.is_date), day_first=bool(day_first))
        return pd.DatetimeIndex(year_first_dates.fillna(other_dates))


def _convert_to_dates(texts: pd.Series, day_first: bool) -> pd.Series:
    return pd.to_datetime(texts, errors="coerce", format="mixed", dayfirst=day_first, utc=True).dt.as_unit(
        "us"
    )


def _convert_time_to_seconds(time: str) -> int:
    """Convert hours, minutes and optional seconds, separated by colons."""
    return sum(int(part) * 60 ** (2 - index) for index, part in enumerate(time.split(":")))

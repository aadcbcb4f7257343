"""Recognition of the columns that identify a row or a subject. It does not use the labels.

A subject is an entity with several rows, such as a patient. A column is an identifier if its name says so, if
its texts match a pattern such as an e-mail address, or if its integers resemble account or serial numbers. A
collision is a row that repeats the value of another.
"""

import math
import re

import numpy as np
import pandas as pd

from nflkit.protocols import RawColumn

MIN_DISTINCT_VALUES = 10
# A column with more rows per value is a category, such as `region_id`, unless it is named after a subject.
MAX_ROWS_PER_VALUE = 30
MIN_ACCOUNT_DIGITS = 9
MIN_CARD_DIGITS = 14
MIN_EXPECTED_COLLISIONS = 8
DENSITY_WINDOW = 8
MIN_GAP_COUNT = 100
UNIX_TIME_RANGE = (0.6e9, 2.2e9)  # seconds, from 1989 to 2039
# E-mail addresses, UUIDs, hexadecimal digests, IPv4 addresses, and card, account or telephone numbers.
PERSONAL_PATTERN = r"\S@\S+\.\S|[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{16}|(?:\d{1,3}\.){3}\d|(?:\d[ ()-]{0,2}){9}"
_SERIAL_PATTERN = r"[a-z]+[-_ #]?\d{4,}"
_ID_WORDS = {"id", "uuid", "guid", "uid", "pid", "identifier", "ssn", "iban", "mrn", "email", "username"}
_NUMBER_WORDS = {"no", "nr", "num", "number", "code", "key", "name"}
_SUBJECT_PATTERN = r"subject|subj|patient|participant|person|user|customer|client|respondent|speaker"
# Alone, these words also name ordinary categories, such as a type of device.
_ENTITY_PATTERN = (
    rf"{_SUBJECT_PATTERN}|account|card|member|student|employee|author|household|session|device|animal|donor"
    r"|phone"
)
_PERSONAL_NAME_PATTERN = r"(?:first|last|full|sur)? ?name|address|e mail"
_PERSONAL_ID_PATTERN = r"ssn|iban|mrn|e ?mail|username"
_CATEGORY_NAME_PATTERN = r"subject|user|customer|client"  # also a school subject or a type of customer


def split_words(name: str) -> list[str]:
    """Split a column name in snake case, camel case or plain text into lowercase words."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", separated.lower())


def is_subject_column(column: RawColumn, value_count: int) -> bool:
    """Return whether `column`, with `value_count` distinct values, is named as the identifier of a subject.

    A column that was not recognized as an identifier has few values, so its name must be unambiguous.
    """
    text = " ".join(split_words(column.name))
    if column.kind == "identifier":
        is_subject = re.fullmatch(f"{_SUBJECT_PATTERN}|{_PERSONAL_ID_PATTERN}", text)
        return bool(is_subject) or _has_suffix(text, _ENTITY_PATTERN, _ID_WORDS | _NUMBER_WORDS)
    if _has_suffix(text, _ENTITY_PATTERN, {"id", "uuid"}) or _has_suffix(
        text, _SUBJECT_PATTERN, _NUMBER_WORDS
    ):
        return True
    is_category = column.kind == "category" and re.fullmatch(_CATEGORY_NAME_PATTERN, text)
    is_flag = value_count <= 2
    return bool(re.fullmatch(_SUBJECT_PATTERN, text)) and not is_category and not is_flag


def _has_suffix(text: str, entity_pattern: str, suffixes: set[str]) -> bool:
    """Return whether `text` ends with an entity and one of `suffixes`, as "patient id" does."""
    return bool(re.search(rf"\b(?:{entity_pattern}) ?(?:{'|'.join(suffixes)})$", text))


def is_identifier_column(name: str, texts: pd.Series, numbers: np.ndarray | None, row_count: int) -> bool:
    """Return whether a column holds identifiers, which may repeat.

    Args:
        name: Name of the column.
        texts: Its distinct lowercase values, without missing ones.
        numbers: The same values as finite numbers, or None if the column is not numeric.
        row_count: Number of rows that have a value.
    """
    if len(texts) < MIN_DISTINCT_VALUES or (numbers is not None and (numbers % 1).any()):
        return False
    has_few_repeats = row_count <= MAX_ROWS_PER_VALUE * len(texts)
    has_digits = numbers is not None or texts.str.contains(r"\d").mean() > 0.5
    if _is_identifier_name(name, has_few_repeats, has_digits):
        return True
    if numbers is not None:
        distinct_numbers = np.unique(numbers)
        return _are_account_numbers(distinct_numbers) or _are_serial_numbers(distinct_numbers, row_count)
    if texts.str.contains(PERSONAL_PATTERN).mean() > 0.5:
        return True
    return bool(has_few_repeats and texts.str.fullmatch(_SERIAL_PATTERN).mean() > 0.5)


def _is_identifier_name(name: str, has_few_repeats: bool, has_digits: bool) -> bool:
    """Match names such as "patient_id" always, and ambiguous ones only if the values support it."""
    words = split_words(name) or [""]
    text = " ".join(words)
    if _has_suffix(text, _ENTITY_PATTERN, _ID_WORDS | _NUMBER_WORDS):
        return True
    if has_digits and re.fullmatch(_SUBJECT_PATTERN, text):
        return True
    has_id_word = words[0] in _ID_WORDS or words[-1] in _ID_WORDS
    is_entity = bool(re.fullmatch(f"{_ENTITY_PATTERN}|{_PERSONAL_NAME_PATTERN}", text))
    return has_few_repeats and (has_id_word or is_entity)


def _are_account_numbers(numbers: np.ndarray) -> bool:
    """Return whether the sorted `numbers` are long, of nearly one width, and not Unix times."""
    if len(numbers) < MIN_DISTINCT_VALUES or numbers[0] < 10 ** (MIN_ACCOUNT_DIGITS - 1):
        return False
    earliest, latest = UNIX_TIME_RANGE
    if any(earliest * unit <= numbers[0] and numbers[-1] <= latest * unit for unit in (1, 1e3, 1e6, 1e9)):
        return False
    min_digits = len(str(int(numbers[0])))
    return min_digits >= MIN_CARD_DIGITS or min_digits == len(str(int(numbers[-1])))


def _are_serial_numbers(numbers: np.ndarray, row_count: int) -> bool:
    """Return whether the sorted distinct `numbers` are spaced too evenly to be independent measurements.

    Measurements that are as dense would collide, and sparse ones have at least exponentially dispersed gaps.
    """
    collision_count = row_count - len(numbers)
    if len(numbers) < MIN_DISTINCT_VALUES or collision_count > row_count / 20 or np.ptp(numbers) >= 2**53:
        return False
    gaps = np.diff(numbers).astype(np.int64)
    window_spans = (numbers[DENSITY_WINDOW:] - numbers[:-DENSITY_WINDOW]) / np.gcd.reduce(gaps)
    expected_collisions = ((DENSITY_WINDOW - 1) / window_spans).sum() / 2
    is_dense = expected_collisions >= MIN_EXPECTED_COLLISIONS or gaps.min() == gaps.max()
    if is_dense and collision_count <= expected_collisions / 10:
        return True
    max_variation = 1 - 4 / math.sqrt(len(gaps))  # four standard errors below an exponential distribution's
    return bool(
        collision_count == 0 and len(gaps) >= MIN_GAP_COUNT and gaps.std() < max_variation * gaps.mean()
    )

"""Selection of a column's categories, in a stored form that omits identifiers and free text."""

import hashlib
import re
from collections import Counter

import numpy as np

from nflkit.certification.independence.identifiers import PERSONAL_PATTERN
from nflkit.data.tabular.cells import Column

MAX_CATEGORIES = 256
VERSION_1_MAX_CATEGORIES = 64
MAX_PLAIN_VALUES = 20  # a column with more distinct values may name people
MIN_PLAIN_OCCURRENCES = 5
MAX_PLAIN_WORDS = 4
MAX_PLAIN_LENGTH = 32
DIGEST_PREFIX = "SHA256:"  # category names are lowercase, so none begins with it
DIGEST_LENGTH = 8


def get_category_names(column: Column) -> np.ndarray:
    """Return the category of each of `column.texts`. "" is a missing value."""
    names = column.texts.str.replace(r"\b\.$", "", regex=True).to_numpy(object)
    return np.where(column.missing, "", names)


def select_categories(
    column: Column, codes: np.ndarray, row_count: int, capacity: int, version: int, is_numeric: bool = False
) -> list[str]:
    """Return the stored form of the most frequent categories that recur and are not constant.

    Args:
        column: The column.
        codes: Codes of the reserved rows that hold a category.
        row_count: Number of reserved rows.
        capacity: Maximum number of categories that the table's other columns leave.
        version: Version of the encoding rules.
        is_numeric: Whether the column has numbers or dates, which do not count as category values.
    """
    limit = min(capacity, VERSION_1_MAX_CATEGORIES if version == 1 else MAX_CATEGORIES)
    names = get_category_names(column)
    distinct_names = set(names[codes] if is_numeric else names)
    has_many_values = len(distinct_names - {""}) > MAX_PLAIN_VALUES
    categories = []
    for name, occurrences in Counter(names[codes]).most_common(limit):
        if 1 < occurrences < row_count:
            is_plain = version == 1 or _can_store_plainly(name, occurrences, has_many_values)
            categories.append(name if is_plain else _compute_digest(name))
    return categories


def find_category_indices(column: Column, categories: list[str]) -> np.ndarray:
    """Return the index in the stored `categories` of each of `column.texts`, or -1."""
    index_by_category = {category: index for index, category in enumerate(categories)}
    has_digests = any(category.startswith(DIGEST_PREFIX) for category in categories)
    indices = []
    for name in get_category_names(column):
        key = _compute_digest(name) if has_digests and name not in index_by_category else name
        indices.append(index_by_category.get(key, -1))
    return np.array(indices)


def _can_store_plainly(name: str, occurrences: int, has_many_values: bool) -> bool:
    if name == "":
        return True
    is_short = len(name) <= MAX_PLAIN_LENGTH and len(name.split()) <= MAX_PLAIN_WORDS
    is_frequent = occurrences >= MIN_PLAIN_OCCURRENCES
    return is_short and is_frequent and not has_many_values and not re.search(PERSONAL_PATTERN, name)


def _compute_digest(name: str) -> str:
    return DIGEST_PREFIX + hashlib.sha256(name.encode()).hexdigest()[:DIGEST_LENGTH]

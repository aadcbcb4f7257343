"""Normalization of cell texts, column names and class names for comparison."""

import re
import unicodedata


def normalize_text(text: str) -> str:
    """Apply NFKC and case folding, replace the Unicode minus with "-", and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("−", "-").split())


def normalize_name(name: str) -> str:
    """Normalize a column or class name. Underscores, and hyphens between words, count as spaces."""
    return normalize_text(re.sub(r"_|(?<=\w)-(?=\w)", " ", name))

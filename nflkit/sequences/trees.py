"""Sequences from expression trees with leaves 2 and i and operators +, × and // (Goldblum et al. 2024)."""

from collections.abc import Iterator, Sequence

import numpy as np

from nflkit.utils.validation import require

SEQUENCE_LENGTH = 30
# Memory sets this limit. No value exceeds 29^(complexity + 1), which fits in int64 well beyond it.
MAX_COMPLEXITY = 8


def sequences_by_complexity(max_complexity: int = 7) -> list[np.ndarray]:
    """Return one `(sequences, 30)` array of values at i = 0, 1, ... for each operator count.

    Each sequence appears only under the smallest operator count that produces it.
    """
    require(
        0 <= max_complexity <= MAX_COMPLEXITY,
        "max_complexity",
        f"must be from 0 to {MAX_COMPLEXITY}, got {max_complexity}.",
    )
    constant_leaf = np.full(SEQUENCE_LENGTH, 2, np.int64)
    index_leaf = np.arange(SEQUENCE_LENGTH, dtype=np.int64)
    levels = [np.stack([constant_leaf, index_leaf])]
    known_rows = {row.tobytes() for row in levels[0]}
    for _ in range(max_complexity):
        candidate_rows = (row.tobytes() for block in _generate_next_level(levels) for row in block)
        new_rows = dict.fromkeys(row for row in candidate_rows if row not in known_rows)
        known_rows.update(new_rows)
        new_values = np.frombuffer(b"".join(new_rows), np.int64)
        levels.append(new_values.reshape(-1, SEQUENCE_LENGTH))
    return levels


def _generate_next_level(levels: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Combine minimal trees, which suffices as a minimal tree has minimal subtrees. `a // 0` is `a`."""
    for left, right in zip(levels, reversed(levels), strict=True):
        a = left[:, None]
        b = right[None]
        if len(left) <= len(right):  # + and × commute
            yield (a + b).reshape(-1, SEQUENCE_LENGTH)
            yield (a * b).reshape(-1, SEQUENCE_LENGTH)
        yield (a // np.maximum(b, 1)).reshape(-1, SEQUENCE_LENGTH)


def spelled(sequence: Sequence[int], digits: int = 30) -> str:
    """Format `sequence` as comma-separated values, truncated after `digits` digits."""
    text = ",".join(map(str, sequence))
    digit_ends = [position for position, character in enumerate(text, start=1) if character != ","]
    return text[: digit_ends[:digits][-1]]

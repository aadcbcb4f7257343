import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nflkit.sequences.repetition import (
    compute_next_bit_accuracy,
    compute_repetition_complexity,
    enumerate_bit_strings,
)


def test_complexity_counts_match_known_values():
    counts = np.bincount(compute_repetition_complexity(enumerate_bit_strings(10)))
    assert counts[1:].tolist() == [2, 2, 6, 12, 30, 54, 118, 198, 318, 284]


@given(st.lists(st.integers(0, 1), min_size=1, max_size=12))
def test_complexity_is_length_of_shortest_repeating_prefix(bits):
    expected = next(size for size in range(1, 13) if (bits[:size] * 12)[: len(bits)] == bits)
    assert compute_repetition_complexity(np.array([bits])) == [expected]


def test_next_bit_accuracy_matches_known_values():
    assert compute_next_bit_accuracy(np.array([0.5, 0.2, 0.15, 0.15])).tolist() == [1, 0.5, 0.25, 0.25]


def test_mean_next_bit_accuracy_is_one_half():
    assert compute_next_bit_accuracy(np.random.default_rng(0).dirichlet(np.ones(64))).mean() == pytest.approx(
        0.5
    )

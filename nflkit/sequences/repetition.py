"""Repetition complexity of bit strings: the length of the shortest prefix that repeats to form a string."""

import numpy as np


def enumerate_bit_strings(length: int) -> np.ndarray:
    """Return all bit strings as a `(2^length, length)` array, in order of their binary values."""
    values = np.arange(2**length)
    shifts = np.arange(length)[::-1]  # the most significant bit is first
    return (values[:, None] >> shifts) & 1


def compute_frequencies(strings: np.ndarray) -> np.ndarray:
    """Return the relative frequency in `strings` of each row of `enumerate_bit_strings`."""
    length = strings.shape[1]
    place_values = 2 ** np.arange(length)[::-1]
    counts = np.bincount(strings @ place_values, minlength=2**length)
    return counts / len(strings)


def compute_repetition_complexity(strings: np.ndarray) -> np.ndarray:
    """Return the shortest period of each row. The last repetition may be truncated."""
    length = strings.shape[1]
    periods = np.full(len(strings), length)
    for period in range(length - 1, 0, -1):
        has_period = (strings[:, period:] == strings[:, :-period]).all(axis=1)
        periods[has_period] = period
    return periods


def compute_next_bit_accuracy(probabilities: np.ndarray) -> np.ndarray:
    """Return the accuracy of greedy next-bit prediction on each row of `enumerate_bit_strings`.

    A tie counts as 1/2. The mean over all strings is 1/2 for any distribution (no free lunch).
    """
    length = len(probabilities).bit_length() - 1
    correct_counts = np.zeros(len(probabilities))
    for prefix_length in range(length):
        by_next_bit = probabilities.reshape(2**prefix_length, 2, -1).sum(axis=2)  # (prefixes, next bit)
        margins = by_next_bit - by_next_bit[:, ::-1]
        is_correct = (1 + np.sign(margins)) / 2
        suffix_count = 2 ** (length - prefix_length - 1)
        correct_counts += is_correct.flatten().repeat(suffix_count)
    return correct_counts / length

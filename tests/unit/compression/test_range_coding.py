import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from nflkit.compression import range_coding


@given(alphabet_size=st.integers(2, 40), symbol_count=st.integers(1, 3000), skew=st.floats(0.01, 5))
def test_symbols_decode_regardless_of_trailing_bits(alphabet_size, symbol_count, skew):
    generator = np.random.default_rng(symbol_count)
    symbols = generator.choice(alphabet_size, symbol_count, p=generator.dirichlet([skew] * alphabet_size))
    code = range_coding.encode_symbols(symbols, alphabet_size)
    for suffix in ("", "1" * 200, "01" * 100):
        assert np.array_equal(
            range_coding.decode_symbols(code + suffix, symbol_count, alphabet_size), symbols
        )


def test_short_codes_are_prefix_free_with_under_two_bits_of_redundancy():
    codes = sorted(
        range_coding.encode_symbols(np.array(symbols), 3) for symbols in itertools.product(range(3), repeat=7)
    )
    assert not any(later.startswith(earlier) for earlier, later in itertools.pairwise(codes))
    assert 0.25 < sum(2.0 ** -len(code) for code in codes) <= 1


def test_long_code_is_within_60_bits_of_entropy():
    symbols = np.random.default_rng(0).choice(5, 100_000, p=[0.02, 0.08, 0.8, 0.08, 0.02])
    assert (
        0
        < len(range_coding.encode_symbols(symbols, 5)) - len(symbols) * entropy(np.bincount(symbols), base=2)
        < 60
    )

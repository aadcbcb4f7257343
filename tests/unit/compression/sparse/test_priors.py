import math

import numpy as np
import pytest
from scipy.stats import betabinom

from nflkit.compression.sparse.codec import HeadMessage, HeadShape
from nflkit.compression.sparse.priors import PolyaTree
from tests.helpers.sparse_heads import to_int64_array


def test_split_frequencies_are_beta_binomial():
    tree = PolyaTree(1000, 5.0, 0.5)
    for count in (1, 7, 4000):
        frequencies = tree.compute_split_frequencies(10, 0, count)
        expected = betabinom.pmf(np.arange(count + 1), count, *tree.compute_pseudocounts(10, np.array(0)))
        np.testing.assert_allclose(frequencies / frequencies.sum(), expected, rtol=1e-6)


def test_position_bits_match_estimate_for_uniform_and_clustered_positions():
    generator = np.random.default_rng(0)
    shape = HeadShape(2, 5000)
    bit_counts = []
    for position_range in (5000, 300):
        positions = np.sort(generator.choice(position_range, 60, replace=False))
        bit_counts.append(
            len(
                HeadMessage(
                    shape, 2 * positions + 1, to_int64_array([1] * 60), to_int64_array([0])
                ).encode_parts()["positions"]
            )
        )
        tree, estimate = PolyaTree.find_best_fit(5000, positions)
        assert bit_counts[-1] == pytest.approx(estimate, abs=2)
        marginal = [
            tree.compute_marginal_bits(positions[:k], positions[k : k + 1], among_used=False)[0]
            for k in range(60)
        ]
        assert sum(marginal) == pytest.approx(estimate)
    assert (
        bit_counts[0] == pytest.approx(math.log2(math.comb(5000, 60)), abs=5)
        and bit_counts[1] < 0.7 * bit_counts[0]
    )

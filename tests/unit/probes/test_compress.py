from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

from nflkit.probes import compress
from nflkit.probes.compress import generate_shuffled_chunks, measure_compressibility


@pytest.mark.parametrize("codec", compress.CODECS)
def test_independent_bytes_show_no_order_dependence(codec):
    Path("dice").write_bytes(np.random.default_rng(0).integers(6, size=20_000, dtype=np.uint8).tobytes())
    result = measure_compressibility("dice", codec)
    assert result.log10_p_order == 0
    assert result.log10_p_uniform < -1000


def test_chunked_shuffle_is_uniform_over_permutations():
    counts = np.bincount([0, 0, 1, 2, 2], minlength=256)
    permutation_counts = Counter(b"".join(generate_shuffled_chunks(counts, 2, seed)) for seed in range(1500))
    assert len(permutation_counts) == 30
    assert chisquare(list(permutation_counts.values())).pvalue > 0.01

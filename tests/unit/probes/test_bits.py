from scipy import stats

from nflkit.probes.bits import compute_string_probabilities, sample_bits
from nflkit.sequences.models import LanguageModel
from nflkit.sequences.repetition import (
    compute_frequencies,
)
from tests.helpers.language_models import save_tiny_model


def test_sample_frequencies_match_exact_probabilities():
    model = LanguageModel.load(save_tiny_model())
    probabilities = compute_string_probabilities(model, 4)
    assert (
        stats.chisquare(
            4000 * compute_frequencies(sample_bits(model, 4000, 4).numpy()),
            4000 * probabilities / probabilities.sum(),
        )[1]
        > 0.01
    )

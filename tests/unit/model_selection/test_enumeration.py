from fractions import Fraction
from itertools import product

import pytest

from nflkit.model_selection import enumeration


def test_count_tree_leaves_matches_known_values():
    expected = {(0, 0, 0, 0): 1, (0, 1, 0, 1): 2, (0, 0, 0, 1): 3, (0, 1, 1, 0): 4}
    assert {truth_table: enumeration.count_tree_leaves(truth_table) for truth_table in expected} == expected


@pytest.mark.parametrize("simple", [False, True])
def test_extreme_learner_errors_match_exhaustive_search(simple):
    """With one of two instances observed, a learner is one prediction per (instance, label) observation."""
    prior = enumeration.create_labeling_prior(1, simple)
    learner_errors = [
        sum(
            probability * (predictions[2 * x + labeling[x]] != labeling[1 - x])
            for labeling, probability in prior.items()
            for x in (0, 1)
        )
        / 2
        for predictions in product((0, 1), repeat=4)
    ]
    errors = enumeration.compute_off_training_set_errors(prior, 1)
    assert (errors["best of all"], errors["worst of all"]) == (min(learner_errors), max(learner_errors))
    assert min(learner_errors) == (Fraction(1, 5) if simple else Fraction(1, 2))

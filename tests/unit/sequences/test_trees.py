import operator
from functools import cache

from nflkit.sequences.trees import sequences_by_complexity, spelled


def test_sequence_counts_match_known_values():
    assert list(map(len, sequences_by_complexity(7))) == [2, 8, 40, 189, 984, 5377, 30179, 175658]


def test_complexities_match_exhaustive_tree_evaluation():
    @cache
    def evaluate_trees(operator_count):
        if not operator_count:
            return {(2,) * 30, tuple(range(30))}
        return {
            tuple(map(operation, left, right))
            for size in range(operator_count)
            for left in evaluate_trees(size)
            for right in evaluate_trees(operator_count - 1 - size)
            for operation in (operator.add, operator.mul, lambda a, b: a // b if b else a)
        }

    for complexity, level in enumerate(sequences_by_complexity(4)):
        assert set(map(tuple, level.tolist())) == evaluate_trees(complexity).difference(
            *map(evaluate_trees, range(complexity))
        )
    assert sequences_by_complexity(7)[7].max() == 29**8


def test_formatted_sequence_is_truncated_to_digit_count():
    assert spelled([10, 11, 345, 6], digits=6) == "10,11,34"

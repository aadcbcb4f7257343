import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nflkit import InputError
from nflkit.compression.codec import read_message
from nflkit.compression.sparse.codec import HeadMessage, HeadShape
from tests.helpers.sparse_heads import to_int64_array


def create_layer_state(shape):
    return nn.Linear(shape.feature_count, shape.class_count, shape.has_bias).state_dict()


@st.composite
def generate_messages(draw):
    shape = HeadShape(draw(st.integers(2, 12)), draw(st.integers(1, 300)), draw(st.booleans()))
    pairs = st.tuples(
        st.integers(0, shape.feature_count - 1), st.integers(shape.first_class, shape.class_count - 1)
    )
    weight_indices = sorted(
        feature * shape.class_count + c for feature, c in draw(st.sets(pairs, max_size=40))
    )
    multiples = [draw(st.integers(-255, 255).filter(bool)) for _ in weight_indices]
    biases = [draw(st.integers(-2047, 2047)) for _ in range(shape.bias_count)]
    return HeadMessage(
        shape,
        *map(to_int64_array, (weight_indices, multiples, biases)),
        draw(st.integers(-20, 20)),
        draw(st.integers(-9, 9)),
    )


@given(generate_messages())
def test_part_lengths_sum_to_message_length(message):
    assert sum(map(len, message.encode_parts().values())) == 8 * len(message.to_bytes())


@given(generate_messages())
def test_message_round_trips(message):
    content = message.to_bytes()
    prior = create_layer_state(message.shape)
    torch.testing.assert_close(
        read_message(content, prior).decode_weights(prior), message.decode_weights(prior), atol=0, rtol=0
    )


@given(generate_messages(), st.binary(min_size=1, max_size=4))
def test_truncated_or_extended_message_is_rejected(message, suffix):
    content = message.to_bytes()
    prior = create_layer_state(message.shape)
    for corrupted in (content + suffix, content[:-1], content[: len(content) // 2]):
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_message(corrupted, prior)


def test_message_has_pinned_bytes_and_weights():
    message = HeadMessage(
        HeadShape(3, 4),
        to_int64_array([1, 2, 9]),
        to_int64_array([2, -1, 5]),
        to_int64_array([3, -4]),
        scale=-2,
        bias_shift=-1,
    )
    assert message.to_bytes().hex() == "1ac22f6f628c5140"
    weights = message.decode_weights(create_layer_state(message.shape))
    assert weights["weight"].tolist() == [[0, 0, 0, 2.5], [1, 0, 0, 0], [-0.5, 0, 0, 0]]
    assert weights["bias"].tolist() == [0, 0.75, -1]


def test_messages_of_small_heads_are_prefix_free():
    shape = HeadShape(3, 2)
    codes = []
    for count in range(4):
        for weight_indices in itertools.combinations(range(6), count):
            for multiples in itertools.product([-1, 2], repeat=count):
                codes.append(
                    HeadMessage(
                        shape,
                        to_int64_array(weight_indices),
                        to_int64_array(multiples),
                        to_int64_array([0, 1]),
                    ).to_bytes()
                )
    assert not any(later.startswith(earlier) for earlier, later in itertools.pairwise(sorted(codes)))

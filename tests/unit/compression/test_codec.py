import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nflkit import InputError
from nflkit.compression.codec import SubspaceMessage, read_message
from nflkit.compression.quantization import (
    QuantizedCoordinates,
    create_uniform_levels,
    quantize_coordinates,
)
from tests.helpers.reference_subspace import RANDOM_PROJECTORS, SHAPES


@st.composite
def generate_messages(draw):
    levels = draw(st.one_of(st.sets(st.integers(-300, 300), min_size=1, max_size=9), st.just({-1, 0, 1})))
    symbols = draw(st.lists(st.integers(0, len(levels) - 1), min_size=1, max_size=300))
    quantized = QuantizedCoordinates(draw(st.integers(0, 255)), tuple(sorted(levels)), torch.tensor(symbols))
    return SubspaceMessage(
        draw(st.sampled_from(RANDOM_PROJECTORS)), draw(st.integers(0, 2**32 - 1)), quantized
    )


@given(generate_messages())
def test_message_round_trips(message):
    content = message.to_bytes()
    decoded = read_message(content, {})
    assert (decoded.projector, decoded.seed) == (message.projector, message.seed)
    assert decoded.coordinates.step_code == message.coordinates.step_code
    assert torch.equal(decoded.coordinates.multiples, message.coordinates.multiples)


@given(generate_messages())
def test_part_lengths_sum_to_message_length(message):
    assert sum(map(len, message.encode_parts().values())) == 8 * len(message.to_bytes())


@given(generate_messages(), st.binary(min_size=1, max_size=6))
def test_truncated_or_extended_message_is_rejected(message, suffix):
    content = message.to_bytes()
    for corrupted in [content + suffix, *(content[:length] for length in range(len(content)))]:
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_message(corrupted, {})


def test_overhead_of_small_message_is_under_48_bits():
    torch.manual_seed(0)
    parts = SubspaceMessage(
        "identity", 0, quantize_coordinates(torch.randn(100), create_uniform_levels(5, 1.0), uniform=True)
    ).encode_parts()
    assert len(parts["header"] + parts["levels"] + parts["padding"]) < 48


@pytest.mark.parametrize(
    ("content", "expected"), [(b"\x21\xff", "newer nflkit"), (b"\x11\x0f" + b"\xff" * 9, "past the limits")]
)
def test_newer_or_oversized_message_is_rejected(content, expected):
    with pytest.raises(InputError, match=expected):
        read_message(content, {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kronecker", "2a32eab1688d4acf"),
        ("kronecker_film", "65052a25f3a66881"),
        ("dense", "b9ebe7b5adf0dfb2"),
        ("sparse", "3b15497aafa5f953"),
    ],
)
def test_version_1_message_decodes_to_pinned_weights(name, expected):
    message = SubspaceMessage(name, 3, QuantizedCoordinates(150, (-5, 0, 2), torch.arange(50) ** 2 % 7 % 3))
    weights = message.decode_weights(
        {str(index): torch.full(shape, 0.1) for index, shape in enumerate(SHAPES)}
    )
    content = message.to_bytes() + b"".join(tensor.numpy().tobytes() for tensor in weights.values())
    assert hashlib.sha256(content).hexdigest()[:16] == expected

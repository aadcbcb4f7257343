"""Codec of `model.nfl`, which stores all learned values as one prefix-free bit string, the message.

The prior is the weights before training, which the decoder already has. The message and the prior together
determine the trained weights, so the message's length in bits is the complexity term of a generalization
bound. Its header has a kind, which selects the `WeightCodec` that parses the rest.

A subspace message stores coordinates `w`, and decodes to `θ0 + P w`, where `θ0` is the prior and the
projector `P` is a random matrix that is regenerated from a seed. docs/formats.md has the bit layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from nflkit.compression import bitstream, range_coding
from nflkit.compression.quantization import STEP_CODE_BITS, QuantizedCoordinates, decode_step
from nflkit.compression.sparse.codec import HEAD_KIND, HeadCodec
from nflkit.compression.subspace.projectors import MAX_DIM, ProjectorName, create_projector
from nflkit.exceptions import SettingError, StorageError

MAX_LEVELS = 256
MAX_MULTIPLE = 2**16
SUBSPACE_KINDS: dict[ProjectorName, int] = {
    "kronecker": 0,
    "kronecker_film": 1,
    "dense": 2,
    "sparse": 3,
    "identity": 4,
}


class Message(Protocol):
    """Encoded weights. No serialization of one kind may be a prefix of another, or the bound is invalid."""

    @property
    def uses_prior_weights(self) -> bool:
        """Whether the weights are relative to the prior's, in which case a trained prior is bounded too."""

    def encode_parts(self) -> dict[str, str]:
        """Return the bit string of each section, from `bitstream.encode_header` to the padding."""

    def to_bytes(self) -> bytes:
        """Return the concatenated sections."""

    def decode_weights(self, prior: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under the keys of `prior`."""


@runtime_checkable
class WeightCodec(Protocol):
    """Parser of the messages of one kind. See `register_codec`."""

    def read_message(self, reader: bitstream.BitReader, prior: Mapping[str, Tensor]) -> Message:
        """Parse the bits after the message kind. Raise `IndexError` if they are malformed."""


@dataclass(frozen=True)
class SubspaceMessage:
    """Message that stores quantized coordinates in a random subspace.

    Attributes:
        projector: Structure of `P`.
        seed: Random seed of `P`.
        coordinates: The vector `w`.
    """

    projector: ProjectorName
    seed: int
    coordinates: QuantizedCoordinates

    @property
    def uses_prior_weights(self) -> bool:
        return True

    def encode_parts(self) -> dict[str, str]:
        """Return the bit string of each section of the message, keyed by section name."""
        levels = self.coordinates.levels
        symbols = self.coordinates.symbols
        gaps = [upper - lower for lower, upper in pairwise(levels)]
        has_unit_gaps = all(gap == 1 for gap in gaps)
        header = [
            bitstream.encode_header(SUBSPACE_KINDS[self.projector]),
            bitstream.encode_gamma(self.seed + 1),
            bitstream.encode_delta(len(symbols)),
        ]
        level_fields = [
            bitstream.encode_fixed(self.coordinates.step_code, STEP_CODE_BITS),
            bitstream.encode_gamma(len(levels)),
            bitstream.encode_signed(levels[0]),
            f"{has_unit_gaps:d}",
        ]
        if not has_unit_gaps:
            level_fields.extend(map(bitstream.encode_gamma, gaps))
        parts = {
            "header": "".join(header),
            "levels": "".join(level_fields),
            "coordinates": range_coding.encode_symbols(symbols.numpy(), len(levels)),
        }
        return bitstream.pad_to_bytes(parts)

    def to_bytes(self) -> bytes:
        return bitstream.pack_bits(self.encode_parts())

    @classmethod
    def read(cls, reader: bitstream.BitReader, projector: ProjectorName) -> "SubspaceMessage":
        """Parse the bits after the message kind. Raise `IndexError` if they are malformed."""
        seed = reader.read_gamma() - 1
        dim = reader.read_delta()
        step_code = reader.read_fixed(STEP_CODE_BITS)
        level_count = reader.read_gamma()
        lowest_level = reader.read_signed()
        if dim > MAX_DIM or level_count > MAX_LEVELS:
            raise StorageError(
                f"The message has {dim:,} coordinates and {level_count:,} levels, past the limits of "
                f"{MAX_DIM:,} and {MAX_LEVELS}."
            )
        has_unit_gaps = reader.read_fixed(1)
        gaps = [1 if has_unit_gaps else reader.read_gamma() for _ in range(level_count - 1)]
        levels = tuple(accumulate(gaps, initial=lowest_level))
        if max(map(abs, levels)) > MAX_MULTIPLE:
            raise IndexError
        symbols = range_coding.decode_symbols(
            reader.read_remainder(), symbol_count=dim, alphabet_size=level_count
        )
        coordinates = QuantizedCoordinates(step_code, levels, torch.from_numpy(symbols).long())
        return cls(projector, seed, coordinates)

    def decode_weights(self, prior: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `θ0 + P w` in float32. `prior` must have the same tensor order as in training."""
        shapes = [tensor.shape for tensor in prior.values()]
        coordinates = self.coordinates
        dim = len(coordinates.symbols)
        projector = create_projector(self.projector, shapes, dim, self.seed).double()
        step = decode_step(coordinates.step_code)
        deltas = projector.expand(coordinates.multiples.double()).mul_(step)
        parts = deltas.split([shape.numel() for shape in shapes])
        weights = {}
        for (name, initial), delta in zip(prior.items(), parts, strict=True):
            weight = initial.cpu().double() + delta.view(initial.shape)
            weights[name] = weight.float()
        return weights


@dataclass(frozen=True)
class SubspaceCodec:
    """The `WeightCodec` of the subspaces of one projector."""

    projector: ProjectorName

    def read_message(self, reader: bitstream.BitReader, prior: Mapping[str, Tensor]) -> SubspaceMessage:
        return SubspaceMessage.read(reader, self.projector)


_CODECS: dict[int, WeightCodec] = {kind: SubspaceCodec(name) for name, kind in SUBSPACE_KINDS.items()}
_CODECS[HEAD_KIND] = HeadCodec()


def register_codec(kind: int, codec: WeightCodec) -> None:
    """Make `read_message`, and so issuing and verifying, parse the messages of `kind` with `codec`.

    Args:
        kind: An unused value of the header's kind field, from 0 to 7.
        codec: The parser. It must not depend on the examples that are counted.

    Raises:
        SettingError: If `kind` is out of range or already registered.
    """
    unused_kinds = [value for value in range(2**bitstream.KIND_BITS) if value not in _CODECS]
    if kind not in unused_kinds:
        raise SettingError("kind", f"must be one of the unused values {unused_kinds}, got {kind}.")
    _CODECS[kind] = codec


def read_message(content: bytes, prior: Mapping[str, Tensor]) -> Message:
    """Parse `content`. Accept only the exact output of `to_bytes`, so that a message has one length."""
    reader = bitstream.BitReader(content)
    try:
        kind = reader.read_kind()
        if kind not in _CODECS:
            raise StorageError(
                f"The message has kind {kind}, expected one of {sorted(_CODECS)}. It is damaged, or its "
                "WeightCodec must be registered with register_codec."
            )
        message = _CODECS[kind].read_message(reader, prior)
        is_valid = message.to_bytes() == content
    except (AssertionError, IndexError):  # the range decoder raises AssertionError on invalid input
        is_valid = False
    if not is_valid:
        raise StorageError(f"The message of {len(content):,} bytes is truncated or corrupt.")
    return message

"""Codec of a sparse head: a network's last linear layer, with few nonzero weights that are all integers.

The message, which is the encoded bit string, has a header and three range-coded sections: the flat indices
of the nonzero weights, their integer values, and the biases. The indices are coded by bisecting the
features recursively, and storing how many indices are in each left half. `prior` is the layer's tensors
before training, of which only the names and shapes are used.

The `_code_` functions both encode and decode, depending on their `SymbolCoder`, so the two directions always
use the same frequencies. docs/formats.md has the bit layout.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from constriction import stream
from torch import Tensor

from nflkit.compression import bitstream, range_coding
from nflkit.compression.quantization import STEP_CODE_COUNT, decode_step, encode_step
from nflkit.compression.sparse import priors
from nflkit.compression.sparse.priors import BIAS_TABLES, MAX_BIAS, MAX_WEIGHT, WEIGHT_TABLES, PolyaTree
from nflkit.exceptions import StorageError

HEAD_KIND = 5
MAX_WEIGHTS = 4096
MAX_SHIFT = 40
TREE_INDEX_BITS = 4
TABLE_INDEX_BITS = 3
_CODES_PER_SCALE = 2  # there are four step codes per factor of 2, and two values of `scale`
_UNIT_STEP_CODE = encode_step(1.0)
# Called as (frequencies, symbol). An encoder writes and returns the symbol; a decoder returns the next one.
SymbolCoder = Callable[[np.ndarray, int], int]


@dataclass(frozen=True)
class HeadShape:
    """Dimensions of a linear head. With two classes, only class 1 has weights. Class 0 never has a bias."""

    class_count: int
    feature_count: int
    has_bias: bool = True

    @classmethod
    def from_tensors(cls, prior: Mapping[str, Tensor]) -> "HeadShape":
        """Infer the shape from a linear layer's weight and optional bias. One logit means two classes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in prior.items()}
        weight_shape, *bias_shapes = list(shapes.values()) or [()]
        is_matrix = len(weight_shape) == 2 and 0 not in weight_shape
        if not is_matrix or bias_shapes not in ([], [weight_shape[:1]]):
            raise StorageError(
                f"A sparse head needs the weight and bias of one linear layer as prior, got {shapes}."
            )
        output_count, feature_count = weight_shape
        return cls(class_count=max(2, output_count), feature_count=feature_count, has_bias=bool(bias_shapes))

    @property
    def first_class(self) -> int:
        """Index of the first class that has weights."""
        return 1 if self.class_count == 2 else 0

    @property
    def weighted_class_count(self) -> int:
        return self.class_count - self.first_class

    @property
    def bias_count(self) -> int:
        return self.class_count - 1 if self.has_bias else 0


@dataclass(frozen=True)
class HeadMessage:
    """Message that stores a sparse linear head.

    Attributes:
        shape: Dimensions of the head.
        weight_indices: Flat indices `feature · shape.class_count + class` of the nonzero weights, ascending.
        multiples: Weight of each entry, as an integer multiple of `step`.
        biases: Biases from class 1 on, as integer multiples of `step · 2 ** bias_shift`.
        scale: Exponent of `step`, which is approximately `√2 ** scale`.
        bias_shift: Base-2 logarithm of the ratio of the bias step to `step`.
    """

    shape: HeadShape
    weight_indices: np.ndarray
    multiples: np.ndarray
    biases: np.ndarray
    scale: int = 0
    bias_shift: int = 0

    @property
    def uses_prior_weights(self) -> bool:
        return False

    @property
    def step(self) -> float:
        """The quantization step of the weights."""
        return decode_step(_UNIT_STEP_CODE + _CODES_PER_SCALE * self.scale)

    def with_step(self, step: float) -> "HeadMessage":
        """Return a copy with approximately this `step`, which scales the logits and keeps the predictions."""
        scale = (encode_step(step) - _UNIT_STEP_CODE) // _CODES_PER_SCALE
        return replace(self, scale=scale)

    def encode_parts(self) -> dict[str, str]:
        """Return the bit string of each section of the message, keyed by section name."""
        tree, _ = PolyaTree.find_best_fit(
            self.shape.feature_count, self.weight_indices // self.shape.class_count
        )
        tree_index = PolyaTree.list_candidates(tree.feature_count).index(tree)
        weight_table = priors.find_cheapest_table(WEIGHT_TABLES, self.multiples).table_index
        bias_table = priors.find_cheapest_table(BIAS_TABLES, self.biases).table_index
        header_fields = [
            bitstream.encode_header(HEAD_KIND),
            bitstream.encode_delta(len(self.weight_indices) + 1),
            bitstream.encode_signed(self.scale),
            bitstream.encode_signed(self.bias_shift),
            bitstream.encode_fixed(tree_index, TREE_INDEX_BITS),
            bitstream.encode_fixed(weight_table, TABLE_INDEX_BITS),
            bitstream.encode_fixed(bias_table, TABLE_INDEX_BITS),
        ]
        body = self._encode_body(tree, weight_table, bias_table)
        return bitstream.pad_to_bytes({"header": "".join(header_fields)} | body)

    def _encode_body(self, tree: PolyaTree, weight_table: int, bias_table: int) -> dict[str, str]:
        encoder = stream.queue.RangeEncoder()
        section_ends = []

        def encode_symbol(frequencies: np.ndarray, symbol: int) -> int:
            encoder.encode(symbol, range_coding.create_categorical_model(frequencies))
            return symbol

        # The generator pauses after each section. The code's length at that point is the section's end.
        for _ in _code_body(encode_symbol, self, tree, weight_table, bias_table):
            section_ends.append(len(range_coding.finish_encoding(encoder)))
        code = range_coding.finish_encoding(encoder)
        positions_end, weights_end, _ = section_ends
        return {
            "positions": code[:positions_end],
            "weights": code[positions_end:weights_end],
            "biases": code[weights_end:],
        }

    def to_bytes(self) -> bytes:
        return bitstream.pack_bits(self.encode_parts())

    @classmethod
    def read(cls, reader: bitstream.BitReader, shape: HeadShape) -> "HeadMessage":
        """Parse the bits after the message kind. Raise `IndexError` if they are malformed."""
        weight_count = reader.read_delta() - 1
        scale = reader.read_signed()
        bias_shift = reader.read_signed()
        tree_index = reader.read_fixed(TREE_INDEX_BITS)
        weight_table = reader.read_fixed(TABLE_INDEX_BITS)
        bias_table = reader.read_fixed(TABLE_INDEX_BITS)
        step_code = _UNIT_STEP_CODE + _CODES_PER_SCALE * scale
        has_valid_scales = abs(bias_shift) <= MAX_SHIFT and 0 <= step_code < STEP_CODE_COUNT
        if weight_count > MAX_WEIGHTS or not has_valid_scales:
            raise IndexError
        tree = PolyaTree.list_candidates(shape.feature_count)[tree_index]
        decoder = range_coding.create_decoder(reader.read_remainder())

        def decode_symbol(frequencies: np.ndarray, _: int) -> int:
            return decoder.decode(range_coding.create_categorical_model(frequencies))

        zeros = np.zeros(weight_count, np.int64)
        placeholder = cls(
            shape, weight_indices=zeros, multiples=zeros, biases=np.zeros(shape.bias_count, np.int64)
        )
        weight_indices, multiples, biases = _code_body(
            decode_symbol, placeholder, tree, weight_table, bias_table
        )
        return cls(shape, weight_indices, multiples, biases, scale=scale, bias_shift=bias_shift)

    def decode_weights(self, prior: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the layer's tensors under the keys of `prior`. The values in `prior` are ignored."""
        flat_weight = torch.zeros(self.shape.feature_count * self.shape.class_count)
        flat_weight[self.weight_indices] = torch.from_numpy(self.multiples * self.step).float()
        weight = flat_weight.view(-1, self.shape.class_count).T
        bias_multiples = np.append(0, self.biases)
        bias = torch.from_numpy(bias_multiples * self.step * 2.0**self.bias_shift).float()
        tensors = {}
        for name, decoded in zip(prior, (weight, bias), strict=False):  # `prior` may have no bias
            output_count = len(prior[name])
            tensors[name] = decoded[-output_count:]  # a layer with one logit omits class 0
        return tensors


class HeadCodec:
    """The `WeightCodec` of sparse heads."""

    def read_message(self, reader: bitstream.BitReader, prior: Mapping[str, Tensor]) -> HeadMessage:
        return HeadMessage.read(reader, HeadShape.from_tensors(prior))


def _code_body(
    code_symbol: SymbolCoder, message: HeadMessage, tree: PolyaTree, weight_table: int, bias_table: int
) -> Iterator[np.ndarray]:
    """Encode or decode the sections after the header.

    Args:
        code_symbol: The encoder or the decoder.
        message: The message to encode, or for decoding, a placeholder with arrays of the right lengths.
        tree: Entropy model of the features.
        weight_table: Index into `WEIGHT_TABLES`.
        bias_table: Index into `BIAS_TABLES`.

    Yields:
        The weight indices, the multiples and the biases, each after it has been coded.
    """
    weight_indices = _code_weight_indices(
        code_symbol, message.shape, tree, level=tree.depth, node=0, weight_indices=message.weight_indices
    )
    yield np.array(list(weight_indices), np.int64)
    yield _code_integers(code_symbol, message.multiples, WEIGHT_TABLES[weight_table], limit=MAX_WEIGHT)
    yield _code_integers(code_symbol, message.biases, BIAS_TABLES[bias_table], limit=MAX_BIAS)


def _code_integers(
    code_symbol: SymbolCoder, values: np.ndarray, frequencies: np.ndarray, limit: int
) -> np.ndarray:
    """Encode or decode `values`, which are in `[−limit, limit]`."""
    symbols = [code_symbol(frequencies, value + limit) for value in values.tolist()]
    return np.array(symbols, np.int64) - limit


def _code_weight_indices(
    code_symbol: SymbolCoder,
    shape: HeadShape,
    tree: PolyaTree,
    level: int,
    node: int,
    weight_indices: np.ndarray,
) -> Iterator[int]:
    """Encode or decode the weight indices under a node of `tree`, by recursively coding the left count.

    Args:
        code_symbol: The encoder or the decoder.
        shape: Dimensions of the head.
        tree: Entropy model of the features.
        level: Height of the node, which covers `2**level` features.
        node: Index of the node within its level.
        weight_indices: The node's ascending weight indices. When decoding, only their number is used.

    Yields:
        The weight indices, in ascending order.
    """
    if level == 0:
        yield from _code_classes(code_symbol, shape, feature=node, weight_indices=weight_indices)
    elif len(weight_indices):
        left_child = 2 * node
        split_frequencies = tree.compute_split_frequencies(level, node, len(weight_indices))
        if split_frequencies is None:
            left_count = len(weight_indices)
        else:
            features = weight_indices // shape.class_count
            is_in_left_child = features >> (level - 1) == left_child
            left_count = code_symbol(split_frequencies, int(is_in_left_child.sum()))
        yield from _code_weight_indices(
            code_symbol, shape, tree, level - 1, left_child, weight_indices[:left_count]
        )
        yield from _code_weight_indices(
            code_symbol, shape, tree, level - 1, left_child + 1, weight_indices[left_count:]
        )


def _code_classes(
    code_symbol: SymbolCoder, shape: HeadShape, feature: int, weight_indices: np.ndarray
) -> Iterator[int]:
    """Encode or decode the weight indices of one feature, as the gaps between their classes."""
    if len(weight_indices) > shape.weighted_class_count:
        raise IndexError
    class_index = shape.first_class
    for position, entry in enumerate(weight_indices.tolist()):
        frequencies = priors.compute_next_class_frequencies(
            remaining_class_count=shape.class_count - class_index, subset_size=len(weight_indices) - position
        )
        if len(frequencies) > 1:
            gap = entry % shape.class_count - class_index
            class_index += code_symbol(frequencies, gap)
        yield feature * shape.class_count + class_index
        class_index += 1

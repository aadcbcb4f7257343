"""Prefix-free range codes as bit strings.

A range coder narrows an interval by each symbol's probability, and any point of the final interval identifies
the symbols. constriction emits whole 32-bit words, but every bit loosens a compression bound.
`finish_encoding` therefore emits only the bits that select a subinterval `[k, k + 1) / 2^m` of the final
interval. Any bits may follow them, so the code needs no length field.
"""

from collections.abc import Iterator

import numpy as np
from constriction import stream

WORD_BITS = 32  # the coder emits words of this size
STATE_BITS = 64
PSEUDOCOUNT = 0.5  # the Krichevsky–Trofimov estimator


def create_categorical_model(frequencies: np.ndarray) -> "stream.model.Categorical":
    """Create an entropy model that can encode every symbol, even one with frequency zero."""
    return stream.model.Categorical(frequencies.astype(np.float64), perfect=False)


def finish_encoding(encoder: "stream.queue.RangeEncoder") -> str:
    """Return the shortest bit string all of whose extensions decode to the symbols in `encoder`."""
    # Recover the coder's final interval `[lower, upper)`.
    emitted_word_count, (lower_state, width) = encoder.pos()
    bit_count = WORD_BITS * emitted_word_count + STATE_BITS
    content = encoder.get_compressed().astype(">u4").tobytes()
    point = int.from_bytes(content.ljust(bit_count // 8, b"\0"), "big")
    lower = point - (point - lower_state) % 2**STATE_BITS
    upper = lower + width

    # Encode its widest dyadic subinterval.
    free_bit_count = width.bit_length() - 1
    while True:
        subinterval_width = 1 << free_bit_count
        index = (lower + subinterval_width - 1) >> free_bit_count  # rounds up exactly, at any size
        if (index + 1) << free_bit_count <= upper:
            return format(index, f"0{bit_count - free_bit_count}b")
        free_bit_count -= 1


def create_decoder(bits: str) -> "stream.queue.RangeDecoder":
    """Create a decoder for `bits`. Trailing bits after the code are ignored."""
    word_count = len(bits) // WORD_BITS + 1
    padded_bits = bits.ljust(WORD_BITS * word_count, "0")
    content = int(padded_bits, 2).to_bytes(len(padded_bits) // 8, "big")
    words = np.frombuffer(content, ">u4").astype(np.uint32)
    return stream.queue.RangeDecoder(words)


def _iterate_blocks(symbol_count: int) -> Iterator[slice]:
    """Yield consecutive blocks, each one symbol longer than a quarter of the symbols before it."""
    start = 0
    while start < symbol_count:
        stop = min(symbol_count, start + 1 + start // 4)
        yield slice(start, stop)
        start = stop


def _create_adaptive_model(counts: np.ndarray) -> "stream.model.Categorical":
    frequencies = counts + PSEUDOCOUNT
    return create_categorical_model(frequencies / frequencies.sum())


def encode_symbols(symbols: np.ndarray, alphabet_size: int) -> str:
    """Encode `symbols` with an adaptive model, so that no frequency table is stored.

    Blocks grow in size. The frequencies for a block are the symbol counts of the previous blocks plus 0.5.
    """
    if alphabet_size == 1:
        return ""
    encoder = stream.queue.RangeEncoder()
    counts = np.zeros(alphabet_size)
    symbols = symbols.astype(np.int32)
    for block in _iterate_blocks(len(symbols)):
        encoder.encode(symbols[block], _create_adaptive_model(counts))
        counts += np.bincount(symbols[block], minlength=alphabet_size)
    return finish_encoding(encoder)


def decode_symbols(bits: str, symbol_count: int, alphabet_size: int) -> np.ndarray:
    symbols = np.zeros(symbol_count, np.int32)
    if alphabet_size == 1:
        return symbols
    decoder = create_decoder(bits)
    counts = np.zeros(alphabet_size)
    for block in _iterate_blocks(symbol_count):
        symbols[block] = decoder.decode(_create_adaptive_model(counts), block.stop - block.start)
        counts += np.bincount(symbols[block], minlength=alphabet_size)
    return symbols

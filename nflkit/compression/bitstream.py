"""Integer codes as bit strings, and the header and padding that all message kinds have in common.

A message is the file that stores a model's learned weights. It starts with a format version and a kind, which
selects its codec, and ends with zeros up to a whole byte. Bits are held as strings of "0" and "1". `parts`
maps the name of each section of a message to its bits, in stored order.

The Elias gamma code of `x` is its binary form, preceded by one zero for each digit after the first. The delta
code stores the number of digits in gamma code instead, which is shorter for large `x`.
"""

from nflkit.exceptions import StorageError

VERSION = 1
MAX_BYTES = 2**25
VERSION_BITS = 4
KIND_BITS = 3
MAX_FIELD_BITS = 64


def encode_fixed(number: int, bit_count: int) -> str:
    """Return `number`, which must be at least 0, in binary with `bit_count` digits."""
    return f"{number:0{bit_count}b}"


def encode_gamma(number: int) -> str:
    """Return the Elias gamma code of `number`, which must be at least 1."""
    return "0" * (number.bit_length() - 1) + f"{number:b}"


def encode_delta(number: int) -> str:
    """Return the Elias delta code of `number`, which must be at least 1."""
    return encode_gamma(number.bit_length()) + f"{number:b}"[1:]


def encode_signed(number: int) -> str:
    """Encode 0, -1, 1, -2, ... as the gamma codes of 1, 2, 3, 4, ..."""
    return encode_gamma(2 * number + 1 if number >= 0 else -2 * number)


def encode_header(kind: int) -> str:
    return encode_fixed(VERSION, VERSION_BITS) + encode_fixed(kind, KIND_BITS)


def pad_to_bytes(parts: dict[str, str]) -> dict[str, str]:
    bit_count = sum(map(len, parts.values()))
    return parts | {"padding": "0" * (-bit_count % 8)}


def pack_bits(parts: dict[str, str]) -> bytes:
    bits = "".join(parts.values())
    return int(bits, 2).to_bytes(len(bits) // 8, "big")


class BitReader:
    """Sequential reader of integer codes.

    The methods raise `IndexError` at the end of the input, and for a field of more than 64 bits.

    Attributes:
        bits: The whole input, most significant bit first.
        position: Index of the next bit. Every `read_` method except `read_remainder` advances it.
    """

    def __init__(self, content: bytes) -> None:
        bit_count = 8 * len(content)
        self.bits = encode_fixed(int.from_bytes(content, "big"), bit_count) if content else ""
        self.position = 0

    def read_kind(self) -> int:
        version = self.read_fixed(VERSION_BITS)
        if version > VERSION:
            raise StorageError(
                f"The message has format version {version}, expected at most {VERSION}. "
                "It is damaged or needs a newer nflkit."
            )
        return self.read_fixed(KIND_BITS)

    def read_fixed(self, bit_count: int) -> int:
        if bit_count > MAX_FIELD_BITS or self.position + bit_count > len(self.bits):
            raise IndexError
        field = self.bits[self.position : self.position + bit_count]
        self.position += bit_count
        return int(field, 2) if field else 0

    def read_gamma(self) -> int:
        zero_count = 0
        while not self.read_fixed(1) and zero_count <= MAX_FIELD_BITS:
            zero_count += 1
        return self.read_fixed(zero_count) + (1 << zero_count)

    def read_delta(self) -> int:
        bit_count = self.read_gamma() - 1
        return self.read_fixed(bit_count) + (1 << bit_count)

    def read_signed(self) -> int:
        number = self.read_gamma()
        return number // 2 if number % 2 else -number // 2

    def read_remainder(self) -> str:
        return self.bits[self.position :]

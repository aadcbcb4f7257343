"""The compressibility of data, compared with the same bytes shuffled (Goldblum et al., appendix B).

If data is drawn uniformly from `N` strings, it compresses to `k` bytes or fewer with probability at most
`256^k / N`. A compressed size is therefore a p-value against uniform randomness. The study computes it for
all strings of the data's length, and for all permutations of its bytes. The shuffled bytes are compressed
too, which shows how much the byte frequencies alone explain.
"""

import bz2
import lzma
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from nflkit.exceptions import DataError
from nflkit.probes.study import Study
from nflkit.utils.io import Key, to_record
from nflkit.utils.plotting import create_panels
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.validation import require_choice

CODECS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Compressor,
    "xz": lzma.LZMACompressor,
    "gzip": partial(zlib.compressobj, 9, wbits=31),
}
CHUNK_BYTES = 2**22
BYTE_VALUE_COUNT = 256


@dataclass(frozen=True)
class Compressibility:
    """Sizes in bytes, and p-values that bound the probability of an output as short as `compressed`.

    The null hypothesis of `log10_p_uniform` is that the bytes are uniformly random. That of `log10_p_order`
    is that only their order is. `files` is the number of files, `size` their total size, and `shuffled` the
    compressed size of a random permutation of their bytes. Each `Key` is the field's name in `result.json`.
    """

    files: Annotated[int, Key("files")]
    size: Annotated[int, Key("size")]
    compressed: Annotated[int, Key("compressed")]
    shuffled: Annotated[int, Key("shuffled")]
    log10_p_uniform: Annotated[float, Key("log10_p_uniform")]
    log10_p_order: Annotated[float, Key("log10_p_order")]


def measure_compressibility(
    path: str | Path, codec: str = "bzip2", track: ProgressTracker = iterate_without_progress
) -> Compressibility:
    """Compress a file, or the files of a directory concatenated in path order, in constant memory.

    Args:
        path: A file, or a directory that is read recursively.
        codec: The compressor, "bzip2", "xz" or "gzip".
        track: Function that wraps an iterable to report progress.

    Returns:
        The sizes of the data before and after compression, and the p-values that they imply.

    Raises:
        SettingError: If `codec` is unknown.
        DataError: If `path` is missing or empty, or changes while it is read.
    """
    require_choice(codec, CODECS, "codec")
    path = Path(path).expanduser()
    candidates = path.rglob("*") if path.is_dir() else [path]
    files = sorted(file for file in candidates if file.is_file())
    byte_histogram = _count_byte_values(files)
    total_byte_count = int(byte_histogram.sum())
    if total_byte_count == 0:
        problem = "contains 0 bytes" if path.exists() else "does not exist"
        raise DataError(f"Expected a non-empty file or directory, but {path} {problem}.")

    original, shuffled = _compress_original_and_shuffled(files, byte_histogram, codec, track)
    if original.input_byte_count != total_byte_count:
        raise DataError(
            f"{path} changed during reading: expected {total_byte_count:,} bytes, "
            f"got {original.input_byte_count:,}."
        )

    uniform_nats = total_byte_count * math.log(BYTE_VALUE_COUNT)
    order_nats = _compute_log_permutation_count(byte_histogram)
    return Compressibility(
        files=len(files),
        size=total_byte_count,
        compressed=original.output_byte_count,
        shuffled=shuffled.output_byte_count,
        log10_p_uniform=_compute_log10_p_value(original.output_byte_count, uniform_nats),
        log10_p_order=_compute_log10_p_value(original.output_byte_count, order_nats),
    )


class _CountingCompressor:
    """A streaming compressor that counts its input and output bytes, and discards the output.

    `output_byte_count` is complete only after `flush`, which must follow the last `write`.
    """

    def __init__(self, codec: str) -> None:
        self._compressor = CODECS[codec]()
        self.input_byte_count = 0
        self.output_byte_count = 0

    def write(self, chunk: bytes) -> None:
        self.input_byte_count += len(chunk)
        self.output_byte_count += len(self._compressor.compress(chunk))

    def flush(self) -> None:
        self.output_byte_count += len(self._compressor.flush())


def _compress_original_and_shuffled(
    files: list[Path], byte_histogram: np.ndarray, codec: str, track: ProgressTracker
) -> tuple[_CountingCompressor, _CountingCompressor]:
    """Compress `files` and a random permutation of their bytes, in two threads.

    Returns:
        The flushed compressors of the original bytes and of the shuffled bytes.
    """
    original = _CountingCompressor(codec)
    shuffled = _CountingCompressor(codec)
    chunk_count = math.ceil(byte_histogram.sum() / CHUNK_BYTES)
    progress = track(range(chunk_count), "Compressing")
    chunks = _read_chunks(files)
    shuffled_chunks = generate_shuffled_chunks(byte_histogram, CHUNK_BYTES)
    with ThreadPoolExecutor(max_workers=1) as pool:
        for _, chunk, shuffled_chunk in zip(progress, chunks, shuffled_chunks, strict=False):
            pending_write = pool.submit(shuffled.write, shuffled_chunk)
            original.write(chunk)
            pending_write.result()
        pending_flush = pool.submit(shuffled.flush)
        original.flush()
        pending_flush.result()
    return original, shuffled


def _count_byte_values(files: list[Path]) -> np.ndarray:
    """Return the number of occurrences of each byte value, of shape `(256,)`."""
    byte_histogram = np.zeros(BYTE_VALUE_COUNT, np.int64)
    for chunk in _read_chunks(files):
        values = np.frombuffer(chunk, np.uint8)
        byte_histogram += np.bincount(values, minlength=BYTE_VALUE_COUNT)
    return byte_histogram


def _compute_log_permutation_count(byte_histogram: np.ndarray) -> float:
    """Return the natural logarithm of the number of byte strings with `byte_histogram`."""
    counts = byte_histogram.tolist()
    log_factorials = [math.lgamma(count + 1) for count in counts]
    return math.lgamma(sum(counts) + 1) - sum(log_factorials)


def _compute_log10_p_value(compressed_bytes: int, entropy_nats: float) -> float:
    """Bound the probability that a uniform source with `entropy_nats` compresses to `compressed_bytes`."""
    # Each codec's output is self-delimiting, so at most 256^k inputs compress to k bytes or fewer.
    compressed_nats = compressed_bytes * math.log(BYTE_VALUE_COUNT)
    return min(0.0, (compressed_nats - entropy_nats) / math.log(10))


def _format_verdict(log10_p: float) -> str:
    exponent = int(log10_p)
    return f"rejected, with p < 1e{exponent}" if exponent < -1 else "not rejected"


def study(path: str | Path, codec: str = "bzip2", track: ProgressTracker = iterate_without_progress) -> Study:
    """Run `measure_compressibility`, and return its result with a figure and a summary."""
    result = measure_compressibility(path, codec, track)
    findings = [
        f"{result.size:,} bytes in {result.files:,} file(s). With {codec}:",
        f"  as they are   {result.compressed:>15,} ({result.compressed / result.size:.1%})",
        f"  shuffled      {result.shuffled:>15,} ({result.shuffled / result.size:.1%})",
        f"That the bytes are uniformly random is {_format_verdict(result.log10_p_uniform)}.",
        f"That their order is uniformly random is {_format_verdict(result.log10_p_order)}.",
    ]
    return Study({"codec": codec} | to_record(result), {"compress": _plot_sizes(result)}, findings)


def _plot_sizes(result: Compressibility) -> Figure:
    figure, [axes] = create_panels(size=(5.5, 2))
    sizes = {
        "compressed": result.compressed,
        "shuffled, then compressed": result.shuffled,
        "as it is": result.size,
    }
    bars = axes.barh(list(sizes), list(sizes.values()))
    axes.bar_label(bars, [f"{size / result.size:.0%}" for size in sizes.values()], padding=3)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.margins(x=0.15)
    return figure


def _read_chunks(files: Iterable[Path]) -> Iterator[bytes]:
    """Yield the concatenated files in chunks of `CHUNK_BYTES` bytes. The last chunk may be shorter."""
    pending = bytearray()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(CHUNK_BYTES - len(pending)):
                pending += block
                if len(pending) == CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
    if pending:
        yield bytes(pending)


def generate_shuffled_chunks(byte_histogram: np.ndarray, chunk_size: int, seed: int = 0) -> Iterator[bytes]:
    """Yield bytes with `byte_histogram` in uniformly random order.

    Each byte is assigned to a random chunk, and each chunk is shuffled.
    """
    generator = np.random.default_rng(seed)
    remaining_counts = byte_histogram.copy()
    byte_values = np.arange(BYTE_VALUE_COUNT, dtype=np.uint8)
    chunk_count = math.ceil(byte_histogram.sum() / chunk_size)
    for remaining_chunk_count in range(chunk_count, 0, -1):
        chunk_counts = generator.binomial(remaining_counts, 1 / remaining_chunk_count)
        remaining_counts -= chunk_counts
        sorted_chunk = byte_values.repeat(chunk_counts)
        yield generator.permutation(sorted_chunk).tobytes()

"""The size of the source code that decodes a message into one of the built-in networks."""

import ast
import inspect
import lzma
from functools import cache

from nflkit.compression import bitstream, codec, quantization, range_coding
from nflkit.compression.sparse import codec as sparse_codec
from nflkit.compression.sparse import priors as sparse_priors
from nflkit.compression.subspace import projectors
from nflkit.models import scattering, small_networks, thresholds
from nflkit.utils import portable_rng

DECODER_MODULES = (
    bitstream,
    range_coding,
    codec,
    portable_rng,
    projectors,
    quantization,
    sparse_codec,
    sparse_priors,
    small_networks,
    scattering,
    thresholds,
)


@cache
def count_code_bits() -> int:
    """Return the LZMA-compressed size of `DECODER_MODULES` in bits, without comments and docstrings."""
    tree = ast.parse("\n".join(map(inspect.getsource, DECODER_MODULES)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant("")
    return 8 * len(lzma.compress(ast.unparse(tree).encode(), lzma.FORMAT_ALONE))

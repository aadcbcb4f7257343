"""Detection of contrastive losses, whose prediction is a matrix of similarities between examples.

The columns of that matrix depend on the other examples of the batch, so it is not a function of one example.
The encoder's embedding is, and takes its role as the prediction.
"""

from collections.abc import Collection, Sequence

from torch import Tensor
from torch.nn import functional as F

from nflkit.tracing.replay import find_ancestor_calls
from nflkit.tracing.tracer import TracedCall
from nflkit.utils.pytree import get_main_output, list_tensors

_PAIRWISE_FUNCTIONS = {"matmul", "__matmul__", "mm", "linear", "inner", "cdist"}
_NORMALIZING_FUNCTIONS = {"normalize", "cosine_similarity", "norm", "linalg_norm", "linalg_vector_norm"}


def find_embedding(
    calls: Sequence[TracedCall], batch_ids: Collection[int], has_synthetic_labels: bool
) -> tuple[Tensor, list[TracedCall]] | None:
    """Find the embedding from which `calls` compute a similarity matrix.

    Args:
        calls: The calls that produce a prediction.
        batch_ids: The `id` of each tensor that preprocessing derived from the batch.
        has_synthetic_labels: Whether the loss has class indices that do not come from the batch. Then the
            similarity of each row to its own positive also counts, as with a memory bank of negatives.

    Returns:
        The embedding and the calls that produce it, or None if `calls` compute no similarity matrix.
    """
    similarity = _find_similarity_call(calls, batch_ids, has_synthetic_labels)
    if similarity is None:
        return None
    ancestors = find_ancestor_calls(similarity.output, calls)
    outputs = [get_main_output(call.output) for call in ancestors if call.module is not None]
    embeddings = [output for output in outputs if output is not None and output.requires_grad]
    if not embeddings:
        return None
    embedding = embeddings[-1]
    encoder_calls = find_ancestor_calls(embedding, ancestors)
    if not any(call.name in _NORMALIZING_FUNCTIONS for call in ancestors):
        return embedding, encoder_calls
    # The loss ignores the embedding's norm, so a penalty on the raw embedding would only shrink it.
    normalization = TracedCall(F.normalize, (embedding,), {"dim": -1}).run_and_record(())
    return normalization.output, [*encoder_calls, normalization]


def _find_similarity_call(
    calls: Sequence[TracedCall], batch_ids: Collection[int], accepts_rowwise: bool
) -> TracedCall | None:
    """Return the first call that compares all pairs of rows of two encodings of the batch."""
    encoding_ids: set[int] = set()
    for call in calls:
        operands = list_tensors((call.args, call.kwargs))
        encodings = [tensor for tensor in operands if id(tensor) in encoding_ids]
        if len(encodings) == 2:
            is_rowwise = call.name == "einsum" and encodings[0].ndim == 2 and call.output.ndim == 1
            if _is_pairwise(call, *encodings) or (accepts_rowwise and is_rowwise):
                return call
        if encodings or any(id(tensor) in batch_ids for tensor in operands):
            encoding_ids.update(map(id, list_tensors(call.output)))
    return None


def _is_pairwise(call: TracedCall, first: Tensor, second: Tensor) -> bool:
    if call.module is not None:
        return False
    if first.ndim == second.ndim == 3:  # broadcast, as in `cosine_similarity(a[:, None], b[None])`
        row_first, column_first = sorted([first, second], key=len, reverse=True)
        return len(row_first) > 1 and row_first.shape[1] == 1 and len(column_first) == 1
    if not first.ndim == second.ndim == 2:
        return False
    if call.name == "einsum":
        subscripts = str(call.args[0]).replace(" ", "").split(",")
        return call.output.ndim == 2 and subscripts[0][0] != subscripts[-1][0]
    return call.name in _PAIRWISE_FUNCTIONS

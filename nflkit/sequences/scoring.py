"""Log-probabilities of many token sequences, with each shared prefix computed once.

Sorted sequences are packed into tries. The network processes a trie as one row, in which each token has its
depth as position ID and attends only to itself and its ancestors.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nflkit.sequences.models import LanguageModel
from nflkit.sequences.onednn import use_onednn_linear
from nflkit.utils.progress import ProgressTracker, iterate_without_progress

Tokens = tuple[int, ...]
MAX_TRIE_TOKENS = 384  # tokens per trie; the cost of attention is quadratic in it
PACKING_TOLERANCE = 1e-3  # on log-probabilities


@dataclass
class _Trie:
    """A prefix tree of sequences. A node is a prefix, and its logits predict the token that follows it.

    Attributes:
        nodes: The index of each prefix, in insertion order, so that ancestors precede their descendants.
        paths: For each sequence, the indices of its proper prefixes. `add_sequence` extends both.
    """

    nodes: dict[Tokens, int] = field(default_factory=dict)
    paths: dict[Tokens, list[int]] = field(default_factory=dict)

    def add_sequence(self, sequence: Tokens) -> None:
        path = []
        for prefix_length in range(1, len(sequence)):
            node_index = self.nodes.setdefault(sequence[:prefix_length], len(self.nodes))
            path.append(node_index)
        self.paths[sequence] = path

    def compute_packed_logits(self, network: Any) -> list[Tensor]:
        """Return each sequence's `(length - 1, vocabulary)` logits, from one row that holds all nodes."""
        is_on_same_path = torch.zeros(len(self.nodes), len(self.nodes), dtype=torch.bool)
        for path in map(torch.tensor, self.paths.values()):
            is_on_same_path[path[:, None], path] = True
        input_ids = torch.tensor([[prefix[-1] for prefix in self.nodes]])  # (1, nodes)
        position_ids = torch.tensor([[len(prefix) - 1 for prefix in self.nodes]])
        # Of the nodes on a common path, those with lower indices are the ancestors.
        attention_mask = torch.where(is_on_same_path.tril(), 0.0, torch.finfo(torch.float32).min)
        output = network(
            input_ids=input_ids.to(network.device),
            position_ids=position_ids.to(network.device),
            attention_mask=attention_mask[None, None].to(network.device),  # (1, 1, nodes, nodes)
            use_cache=False,
        )
        return [output.logits[0, path] for path in self.paths.values()]

    def compute_padded_logits(self, network: Any) -> list[Tensor]:
        """Return the result of `compute_packed_logits`, from one padded row per sequence."""
        rows = [torch.tensor(sequence[:-1]) for sequence in self.paths]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
        logits = network(padded, use_cache=False).logits
        return [row_logits[: len(row)] for row_logits, row in zip(logits, rows, strict=True)]


def _build_tries(sequences: Sequence[Tokens]) -> Iterator[_Trie]:
    """Divide the distinct `sequences` among tries. Sorting puts shared prefixes in the same trie."""
    trie = _Trie()
    for sequence in sorted(set(sequences)):
        if trie.paths and len(trie.nodes) + len(sequence) > MAX_TRIE_TOKENS:
            yield trie
            trie = _Trie()
        trie.add_sequence(sequence)
    yield trie


def _supports_packing(network: Any, trie: _Trie) -> bool:
    """Check that packed logits match unpacked logits.

    Recurrent models, and models that compute their own positions as in ALiBi, reject or ignore the mask.
    """
    last_trie = _Trie()
    last_trie.add_sequence(next(reversed(trie.paths)))
    with suppress(AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        packed_logits = trie.compute_packed_logits(network)[-1]
        padded_logits = last_trie.compute_padded_logits(network)[0]
        return torch.allclose(
            packed_logits.log_softmax(1), padded_logits.log_softmax(1), rtol=0, atol=PACKING_TOLERANCE
        )
    return False


@torch.no_grad()
def compute_log_probabilities(
    model: LanguageModel,
    sequences: Sequence[Sequence[int]],
    alphabet: Sequence[int],
    full_vocabulary: bool = False,
    track: ProgressTracker = iterate_without_progress,
) -> list[Tensor]:
    """Score each token in `alphabet`, conditioned on the start token and all preceding tokens.

    Args:
        model: The language model.
        sequences: Token IDs of each sequence, without the start token.
        alphabet: IDs of the tokens to score. Other tokens are only context.
        full_vocabulary: Whether the softmax is over the whole vocabulary instead of `alphabet`.
        track: Function that wraps an iterable to report progress.

    Returns:
        For each sequence, the log-probabilities of shape `(scored tokens,)`, on the CPU.
    """
    prefixed_sequences = [(model.start, *sequence) for sequence in sequences]
    logit_columns = {token: token if full_vocabulary else index for index, token in enumerate(alphabet)}
    tries = list(_build_tries(prefixed_sequences))
    largest_trie = max(tries, key=lambda trie: len(trie.paths))
    scores = {}
    with (
        use_onednn_linear(model.network),
        nullcontext() if full_vocabulary else model.restrict_vocabulary(alphabet),
    ):
        use_packing = _supports_packing(model.network, largest_trie)
        for trie in track(tries, f"Scoring with {model.name}"):
            compute_logits = trie.compute_packed_logits if use_packing else trie.compute_padded_logits
            for sequence, logits in zip(trie.paths, compute_logits(model.network), strict=True):
                scores[sequence] = _gather_log_probabilities(logits, sequence[1:], logit_columns)
    return [scores[sequence] for sequence in prefixed_sequences]


def _gather_log_probabilities(logits: Tensor, targets: Tokens, logit_columns: dict[int, int]) -> Tensor:
    """Return the log-probabilities of the `targets` that have a column in `(targets, columns)` logits."""
    rows = [row for row, token in enumerate(targets) if token in logit_columns]
    columns = [logit_columns[targets[row]] for row in rows]
    return logits.log_softmax(dim=1)[rows, columns].cpu()

"""A one-layer transformer that is small enough for grokking experiments on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class OneLayerTransformer(nn.Module):
    """Maps `(n, length)` tokens to logits over the same vocabulary, read at an appended "=" token.

    With one layer, the outputs at the other positions are unused, so they are not computed. LayerNorm has no
    affine parameters, because they would let the network undo weight decay.

    Args:
        num_classes: Size of the input and output vocabulary, at least 1.
        input_shape: Shape `(length,)` of one example, without the "=" token.
        width: Embedding dimension, a positive multiple of `heads`.
        heads: Number of attention heads, at least 1.

    Examples:
        >>> import torch
        >>> from nflkit import OneLayerTransformer
        >>> network = OneLayerTransformer(num_classes=97, input_shape=(2,))
        >>> network(torch.tensor([[3, 5], [10, 96]])).shape
        torch.Size([2, 97])
    """

    def __init__(
        self, num_classes: int, input_shape: Sequence[int], width: int = 128, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(num_classes, width)
        self.positions = nn.Parameter(torch.randn(input_shape[0], width) / 2)
        self.equals = nn.Parameter(torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.head = nn.Linear(width, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        operands = self.tokens(tokens) + self.positions
        equals = self.equals.expand(len(tokens), -1, -1)  # (n, 1, width)
        attended, _ = self.attention(equals, operands, operands, need_weights=False)
        hidden = self.norm(equals + attended).squeeze(1)
        hidden = self.norm(hidden + self.mlp(hidden))
        return self.head(hidden)

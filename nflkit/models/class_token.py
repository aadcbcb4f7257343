"""A timm ViT that skips the last block's MLP on the patch tokens, which the head does not read."""

from typing import Any

from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


class ClassTokenViT(VisionTransformer):
    """Has the parameters and logits of its base class. `forward_features` still returns all tokens."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.grad_checkpointing or self.global_pool != "token":
            return super().forward(x, *args, **kwargs)
        tokens = self._pos_embed(self.patch_embed(x))
        tokens = self.norm_pre(self.patch_drop(tokens))
        last_block: Any = self.blocks[-1]
        for block in list(self.blocks)[:-1]:
            tokens = block(tokens)
        attended = last_block.attn(last_block.norm1(tokens))
        tokens = tokens + last_block.drop_path1(last_block.ls1(attended))
        tokens = tokens[:, :1]  # the class token
        mlp_output = last_block.mlp(last_block.norm2(tokens))
        tokens = tokens + last_block.drop_path2(last_block.ls2(mlp_output))
        return self.forward_head(self.norm(tokens))


def skip_unread_tokens(network: nn.Module) -> None:
    """Convert `network` to `ClassTokenViT` in place if it is a plain timm `VisionTransformer`."""
    if type(network) is VisionTransformer and type(network.blocks[-1]) is Block:
        network.__class__ = ClassTokenViT

"""Decision trees stored as integer tensors, whose sum is exact on every device.

Leaf values are fixed-point numbers, so the order of summation does not matter. All rows descend all trees at
once, one level per iteration. A row that has reached a leaf stays there for the remaining iterations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nflkit.exceptions import StorageError
from nflkit.models.sizes import check_size

LEAF_RESOLUTION = 2**20
LEAF_THRESHOLD = 2**31 - 1  # no feature exceeds it
NO_MASK = -(2**30)  # negative after adding any feature
MAX_TREES = 2**16
MAX_NODES = 2**24
MAX_DEPTH = 32
MAX_MASK_SIZE = 2**28
TRAVERSALS_PER_CHUNK = 2**17


class TreeEnsemble(nn.Module):
    """Maps int32 features `(n, feature_count)` to the float64 sum of the leaf values for each class.

    The nodes of all trees are numbered together. A row moves from a node to its `left_children` entry, or to
    the node after that if its feature exceeds the threshold or is set in the node's category mask. A leaf is
    its own left child.

    Args:
        feature_count: Number of features.
        num_classes: Number of outputs.
        tree_count: Number of trees. Each contributes to one class.
        node_count: Number of nodes of all trees, including the leaves.
        depth: Number of splits on the longest path.
        mask_size: Total length of the category masks, including the leading `False` for nodes without one.

    Attributes:
        roots: The root node of each tree.
        tree_classes: The class that each tree contributes to.
        split_features: The index of the feature that each node tests.
        thresholds: The threshold of each node, or `LEAF_THRESHOLD` if it has none.
        left_children: The left child of each node.
        mask_offsets: Where each node's category mask starts in `masks`, or `NO_MASK`.
        leaf_values: The value of each node, in units of `1 / LEAF_RESOLUTION`.
        masks: The concatenated category masks, which are true for the categories that go right.

    Raises:
        SettingError: If a size is out of range.
        StorageError: From `load_state_dict`, if a stored index is out of range.
    """

    roots: Tensor
    tree_classes: Tensor
    split_features: Tensor
    thresholds: Tensor
    left_children: Tensor
    mask_offsets: Tensor
    leaf_values: Tensor
    masks: Tensor

    def __init__(
        self,
        feature_count: int,
        num_classes: int,
        tree_count: int,
        node_count: int,
        depth: int,
        mask_size: int,
    ) -> None:
        super().__init__()
        check_size("tree_count", tree_count, 1, MAX_TREES)
        check_size("node_count", node_count, tree_count, MAX_NODES)
        check_size("depth", depth, 0, MAX_DEPTH)
        check_size("mask_size", mask_size, 1, MAX_MASK_SIZE)
        self.feature_count = feature_count
        self.num_classes = num_classes
        self.depth = depth
        for name in ("roots", "tree_classes"):
            self.register_buffer(name, torch.zeros(tree_count, dtype=torch.int32))
        for name in ("split_features", "left_children", "mask_offsets", "leaf_values"):
            self.register_buffer(name, torch.zeros(node_count, dtype=torch.int32))
        self.register_buffer("thresholds", torch.full((node_count,), LEAF_THRESHOLD, dtype=torch.int32))
        self.register_buffer("masks", torch.zeros(mask_size, dtype=torch.bool))
        self.register_load_state_dict_post_hook(_check_indices)

    def get_sizes(self) -> dict[str, int]:
        """Return the constructor's arguments that do not follow from the data."""
        return {
            "tree_count": len(self.roots),
            "node_count": len(self.thresholds),
            "depth": self.depth,
            "mask_size": len(self.masks),
        }

    def forward(self, features: Tensor) -> Tensor:
        rows_per_chunk = max(1, TRAVERSALS_PER_CHUNK // len(self.roots))
        sums = [self._sum_leaf_values(chunk) for chunk in features.split(rows_per_chunk)]
        return torch.cat(sums).cpu().double() / LEAF_RESOLUTION

    def _sum_leaf_values(self, features: Tensor) -> Tensor:
        """Map `(n, feature_count)` features to the `(n, classes)` int64 sums of the leaf values."""
        row_count = len(features)
        leaf_values = self.leaf_values.index_select(0, self._find_leaves(features))
        leaf_values = leaf_values.view(len(self.roots), row_count).long()
        sums = leaf_values.new_zeros(self.num_classes, row_count)
        return sums.index_add_(0, self.tree_classes, leaf_values).T

    def _find_leaves(self, features: Tensor) -> Tensor:
        """Return the leaf of each tree and row, flattened in that order."""
        row_indices = torch.arange(len(features), dtype=torch.int32, device=features.device)
        row_offsets = (row_indices * self.feature_count).repeat(len(self.roots))
        flat_features = features.flatten()
        nodes = self.roots.repeat_interleave(len(features))  # (trees * n,), like `row_offsets`
        for _ in range(self.depth):
            feature_indices = row_offsets + self.split_features.index_select(0, nodes)
            values = flat_features.index_select(0, feature_indices)
            is_right = values > self.thresholds.index_select(0, nodes)
            if len(self.masks) > 1:
                mask_indices = self.mask_offsets.index_select(0, nodes) + values
                is_right |= self.masks.index_select(0, mask_indices.clamp(0, len(self.masks) - 1))
            nodes = self.left_children.index_select(0, nodes) + is_right
        return nodes


def _check_indices(ensemble: TreeEnsemble, incompatible_keys: Any) -> None:
    """Reject loaded buffers with which a traversal would index out of range."""
    node_count = len(ensemble.thresholds)
    has_mask = ensemble.mask_offsets != NO_MASK
    can_move_right = (ensemble.thresholds != LEAF_THRESHOLD) | has_mask | ensemble.masks[0]
    indices_and_limits: dict[str, tuple[Tensor, Tensor | int]] = {
        "roots": (ensemble.roots, node_count),
        "tree_classes": (ensemble.tree_classes, ensemble.num_classes),
        "split_features": (ensemble.split_features, ensemble.feature_count),
        "left_children": (ensemble.left_children, node_count - can_move_right.int()),
        "mask_offsets": (ensemble.mask_offsets[has_mask], len(ensemble.masks)),
    }
    for name, (indices, limit) in indices_and_limits.items():
        invalid_indices = indices[(indices < 0) | (indices >= limit)]
        if len(invalid_indices):
            raise StorageError(
                f"The trees' {name} has the index {int(invalid_indices[0])}, which is out of range. "
                "Restore the original model file, or certify again."
            )

"""Conversion of a LightGBM model of integer features to a `TreeEnsemble`.

LightGBM dumps each tree as nested dictionaries. A `TreeEnsemble` stores the nodes of all trees in flat
integer tensors, in which a right child directly follows its sibling and a leaf is its own left child. A
numeric split goes right above its threshold. A categorical split has a mask with one flag per category code,
and goes right where that is true.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import lightgbm
import torch

from nflkit.models.table_ensemble import convert_to_fixed_point
from nflkit.models.tree_ensemble import LEAF_RESOLUTION, LEAF_THRESHOLD, NO_MASK, TreeEnsemble


def convert_booster(
    booster: lightgbm.Booster, class_count: int, code_counts: Mapping[int, int], scale: float = 1.0
) -> TreeEnsemble:
    """Return an ensemble whose logits are `scale` times the raw scores of `booster`.

    Args:
        booster: A classifier of integer features without NaNs. A binary one's score is the second logit.
        class_count: Number of classes.
        code_counts: Number of possible values of each categorical feature, by the feature's index.
        scale: Factor for the leaf values.
    """
    trees = booster.dump_model()["tree_info"]
    nodes = _NodeTable(code_counts)
    roots = [nodes.add_tree(tree["tree_structure"]) for tree in trees]
    tree_classes = [1 if class_count == 2 else index % class_count for index in range(len(trees))]

    state = {name: torch.tensor(column, dtype=torch.int32) for name, column in nodes.columns.items()}
    leaf_values = torch.tensor(nodes.leaf_values, dtype=torch.float64)
    state["leaf_values"] = convert_to_fixed_point(scale * leaf_values, LEAF_RESOLUTION)
    state["roots"] = torch.tensor(roots)
    state["tree_classes"] = torch.tensor(tree_classes)
    state["masks"] = torch.frombuffer(nodes.masks, dtype=torch.bool)
    ensemble = TreeEnsemble(
        feature_count=booster.num_feature(),
        num_classes=class_count,
        tree_count=len(trees),
        node_count=len(leaf_values),
        depth=nodes.depth,
        mask_size=len(nodes.masks),
    )
    ensemble.load_state_dict(state)
    return ensemble


class _NodeTable:
    """The nodes of LightGBM's dumped trees in breadth-first order, which makes siblings adjacent.

    Attributes:
        columns: One list per `TreeEnsemble` buffer, with one item per node. `add_tree` extends these,
            `leaf_values` and `masks`, and updates `depth`.
        leaf_values: The value of each node, which is 0 for a split.
        masks: The concatenated category masks, after one false flag for the nodes without a mask.
        depth: Number of splits on the longest path.
    """

    def __init__(self, code_counts: Mapping[int, int]) -> None:
        self.code_counts = code_counts
        self.columns: dict[str, list[int]] = defaultdict(list)
        self.leaf_values: list[float] = []
        self.masks = bytearray([False])
        self.depth = 0

    def add_tree(self, root: dict[str, Any]) -> int:
        """Append a tree's nodes, and return the index of its root."""
        root_index = len(self.leaf_values)
        queue = deque([(root, 0)])
        while queue:
            node, depth = queue.popleft()
            index = len(self.leaf_values)
            self.depth = max(self.depth, depth)
            if "leaf_value" in node:
                self._add_node(node, left_child=index)
            else:
                # The queued nodes are appended before this node's children.
                self._add_node(node, left_child=index + 1 + len(queue))
                queue.append((node["left_child"], depth + 1))
                queue.append((node["right_child"], depth + 1))
        return root_index

    def _add_node(self, node: dict[str, Any], left_child: int) -> None:
        """Append a leaf, a numeric split ("<=") or a categorical split ("==")."""
        threshold = LEAF_THRESHOLD
        mask_offset = NO_MASK
        if node.get("decision_type") == "<=":
            threshold = math.floor(node["threshold"])
        elif node.get("decision_type") == "==":
            mask_offset = len(self.masks)
            self.masks += bytes([True]) * self.code_counts[node["split_feature"]]
            for left_code in str(node["threshold"]).split("||"):
                self.masks[mask_offset + int(left_code)] = False
        self.columns["split_features"].append(node.get("split_feature", 0))
        self.columns["thresholds"].append(threshold)
        self.columns["mask_offsets"].append(mask_offset)
        self.columns["left_children"].append(left_child)
        self.leaf_values.append(node.get("leaf_value", 0.0))

import numpy as np
import pytest
import torch

from nflkit.exceptions import SettingError, StorageError
from nflkit.models.table_ensemble import INPUT_RESOLUTION, QUANTILE_COUNT, TableEnsemble, restore_values
from nflkit.models.tree_ensemble import LEAF_RESOLUTION, LEAF_THRESHOLD, NO_MASK, TreeEnsemble

STUMP_SIZES = {"tree_count": 1, "node_count": 3, "depth": 1, "mask_size": 1}


def load_stump(**changes):
    """Load a tree that gives class 1 the logit 2 if feature 1 exceeds 7, and otherwise -1."""
    state = {
        "roots": [0],
        "tree_classes": [1],
        "split_features": [1, 0, 0],
        "thresholds": [7, LEAF_THRESHOLD, LEAF_THRESHOLD],
        "left_children": [1, 1, 2],
        "mask_offsets": [NO_MASK] * 3,
        "leaf_values": [0, -LEAF_RESOLUTION, 2 * LEAF_RESOLUTION],
        "masks": [False],
    }
    ensemble = TreeEnsemble(2, 2, **STUMP_SIZES)
    ensemble.load_state_dict({name: torch.tensor(values) for name, values in (state | changes).items()})
    return ensemble


def test_stump_splits_above_its_threshold():
    features = torch.tensor([[9, 7], [0, 8]], dtype=torch.int32)
    assert load_stump()(features).tolist() == [[0, -1], [0, 2]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("roots", [3]),
        ("tree_classes", [2]),
        ("split_features", [-1, 0, 0]),
        ("left_children", [2, 1, 2]),
        ("mask_offsets", [1, NO_MASK, NO_MASK]),
    ],
)
def test_stored_index_out_of_range_is_refused(name, values):
    with pytest.raises(StorageError, match=name):
        load_stump(**{name: values})


@pytest.mark.parametrize("name", STUMP_SIZES)
def test_oversized_trees_are_refused(name):
    with pytest.raises(SettingError, match=name):
        TableEnsemble(2, 2, trees=STUMP_SIZES | {name: 10**12})


def test_more_indicators_than_inputs_are_refused():
    with pytest.raises(SettingError, match="category_counts"):
        TableEnsemble(5, 2, category_counts=[3, 3])


def test_restored_values_match_numpy_interpolation():
    quantiles = np.sort(np.random.default_rng(0).integers(-(10**6), 10**6, QUANTILE_COUNT))
    ranks = torch.arange(-INPUT_RESOLUTION, INPUT_RESOLUTION + 1)
    values = restore_values(ranks[:, None], torch.from_numpy(quantiles)[:, None])
    grid = np.linspace(-INPUT_RESOLUTION, INPUT_RESOLUTION, QUANTILE_COUNT)
    np.testing.assert_allclose(values.flatten(), np.interp(ranks.numpy(), grid, quantiles), atol=1)


def test_logits_do_not_depend_on_the_batch():
    generator = torch.Generator().manual_seed(0)
    network = TableEnsemble(300, 7)
    for buffer in network.linear.buffers():
        buffer.random_(-50_000, 50_000, generator=generator)
    rows = 2 * torch.rand(64, 300, generator=generator) - 1
    assert torch.equal(network(rows), torch.cat([network(row) for row in rows.split(1)]))

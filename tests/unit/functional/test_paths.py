import torch
from hypothesis import given
from hypothesis import strategies as st

from nflkit.functional.paths import create_cosine_nodes, interpolate_boxes, resample_rows, sample_pairs


def test_random_nodes_are_stratified():
    angles = torch.acos(1 - 2 * create_cosine_nodes(5, 1000)) * 5 / torch.pi
    assert torch.equal(angles.floor(), torch.arange(5.0).expand(1000, -1).double())


@given(row_count=st.integers(2, 30), num_paths=st.integers(1, 70))
def test_pairs_are_sampled_without_replacement(row_count, num_paths):
    starts, ends = sample_pairs(row_count, num_paths)
    assert len(starts) == num_paths and (starts != ends).all()
    first_round = torch.cat([starts[: row_count // 2], ends[: row_count // 2]])
    assert len(first_round.unique()) == len(first_round)


def test_box_path_pastes_rectangle_with_area_of_node():
    start = torch.zeros(1, 1, 8, 12)
    point = interpolate_boxes(start, start + 1, torch.tensor([[0.25]]), torch.tensor([[0.5, 1.0]]))
    expected = start.clone()
    expected[..., 2:6, 6:12] = 1
    torch.testing.assert_close(point, expected)


def test_box_path_is_nested_and_has_exact_area():
    generator = torch.Generator().manual_seed(0)
    start = torch.zeros(5, 2, 9, 14)
    nodes = torch.linspace(0, 1, 11).expand(5, -1)
    points = interpolate_boxes(start, start + 1, nodes, torch.rand(5, 2, generator=generator)).unflatten(
        0, (5, 11)
    )
    torch.testing.assert_close(points.mean((2, 3, 4)), nodes)
    assert points.diff(dim=1).min() > -1e-5


def test_resampling_follows_weights():
    rows = resample_rows(torch.arange(8), torch.tensor([0, 1, 0, 5, 0, 2, 0, 0]) / 3)
    assert rows.bincount(minlength=8).tolist() == [0, 1, 0, 5, 0, 2, 0, 0]


def test_resampling_with_equal_weights_is_identity():
    rows = torch.randperm(4096)
    assert torch.equal(resample_rows(rows, torch.full((4096,), 0.1)), rows)

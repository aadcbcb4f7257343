import torch
from hypothesis import given
from hypothesis import strategies as st

from nflkit.data.image.datasets import LabeledImages


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.floats(0, 1))
def test_stratified_split_partitions_in_class_proportions(labels, fraction):
    labels = torch.tensor(labels)
    first_size = int(fraction * len(labels))
    first, rest = LabeledImages(torch.arange(len(labels)), labels).split(first_size, stratified=True)
    assert len(first) == first_size
    assert torch.cat([first.images, rest.images]).sort().values.tolist() == list(range(len(labels)))
    expected = labels.bincount(minlength=4) * first_size / len(labels)
    assert (first.labels.bincount(minlength=4) - expected).abs().max() <= 2

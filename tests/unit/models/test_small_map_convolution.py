import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nflkit.models.small_map_convolution import speed_up_convolutions


@given(
    height=st.integers(1, 4),
    width=st.integers(1, 4),
    kernel_size=st.sampled_from([1, 2, 3, 5]),
    stride=st.sampled_from([1, 1, 2]),
    bias=st.booleans(),
)
def test_output_and_gradients_match_torch_convolution(height, width, kernel_size, stride, bias):
    torch.manual_seed(0)
    reference = nn.Conv2d(3, 5, kernel_size, stride, kernel_size // 2, bias=bias).double()
    images = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    results = []
    for conv in (reference, speed_up_convolutions(copy.deepcopy(reference))):
        output = conv(images)
        results.append((output, torch.autograd.grad(output.sin().sum(), [images, *conv.parameters()])))
    torch.testing.assert_close(*results)

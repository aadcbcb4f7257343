import pytest
import timm
import torch

from nflkit import Classifier


@pytest.mark.parametrize("arguments", [{}, {"global_pool": "avg"}, {"init_values": 0.5, "reg_tokens": 2}])
def test_optimized_vit_output_and_gradients_match_timm(arguments):
    arguments = arguments | {"img_size": 32, "depth": 2}
    optimized = Classifier("vit_tiny_patch16_224", 5, network_args=arguments).network.double()
    reference = timm.create_model("vit_tiny_patch16_224", num_classes=5, **arguments).double()
    reference.load_state_dict(optimized.state_dict())
    images = torch.rand(2, 3, 32, 32, dtype=torch.float64)
    results = [
        (network(images), torch.autograd.grad(network(images).sum(), network.parameters()))
        for network in (optimized, reference)
    ]
    torch.testing.assert_close(*results)

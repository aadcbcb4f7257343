import torch

from nflkit.compression.quantization import cluster_levels, decode_step, quantize_coordinates


def test_quantized_levels_recover_cluster_centres():
    torch.manual_seed(0)
    centres = torch.tensor([-1.3, 0.1, 0.9]).repeat(200)
    coordinates = centres + 0.02 * torch.randn(600)
    quantized = quantize_coordinates(coordinates, cluster_levels(coordinates, 3), uniform=False)
    assert (quantized.multiples * decode_step(quantized.step_code) - centres).abs().max() < 0.15

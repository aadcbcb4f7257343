import pytest
import torch

from nflkit import EffectiveDegree, effective_degree


def test_metric_accumulates_mean_and_standard_error():
    torch.manual_seed(0)
    start, end = torch.randn(2, 30, 3)
    metric = EffectiveDegree(num_nodes=12, normalized=True)
    metric.update(torch.sin, start[:7], end[:7])
    metric(torch.sin, start[7:], end[7:])
    degrees = effective_degree(torch.sin, start, end, 12, normalized=True).numpy()
    assert metric.compute().item() == pytest.approx(degrees.mean(), rel=1e-5)
    assert metric.standard_error().item() == pytest.approx(degrees.std(ddof=1) / 30**0.5, rel=1e-3)

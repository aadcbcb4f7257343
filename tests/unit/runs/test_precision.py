import pytest
import torch

from nflkit.runs import precision
from tests.helpers import TinyNet


@pytest.mark.parametrize(
    ("bfloat16_seconds", "expected"), [(0.5, "bf16-mixed"), (0.9, "32-true"), (2, "32-true")]
)
def test_cpu_selects_bfloat16_only_if_clearly_faster(monkeypatch, bfloat16_seconds, expected):
    measure_step_seconds = precision.measure_step_seconds
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(
        precision,
        "measure_step_seconds",
        lambda *args: measure_step_seconds(*args) and (bfloat16_seconds if args[2] else 1),
    )
    model = TinyNet(3)
    assert precision.select_precision(model, torch.rand(4, 3, 8, 8), torch.device("cpu")) == expected
    assert model[1].num_batches_tracked == 0

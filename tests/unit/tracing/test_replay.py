from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.paths import Paths
from tests.helpers.traced_steps import trace_step

MIDPOINTS = Paths(torch.tensor([0, 1]), torch.tensor([2, 3]), torch.tensor([[0.5], [0.5]]))


@dataclass(frozen=True)
class FrozenBatch:
    inputs: torch.Tensor
    labels: torch.Tensor


class BatchLinear(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.inputs).tanh()


def test_fields_of_frozen_dataclass_are_interpolated():
    model = BatchLinear(6, 3)
    batch = FrozenBatch(torch.randn(4, 6), torch.randint(3, (4,)))
    step = trace_step(model, batch, lambda batch: F.cross_entropy(model(batch), batch.labels))
    expected = model(FrozenBatch((batch.inputs[:2] + batch.inputs[2:]) / 2, batch.labels))
    torch.testing.assert_close(step.along(MIDPOINTS), expected)


def test_embeddings_are_interpolated_when_point_count_equals_batch_size():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))
    tokens = torch.randint(9, (2, 3))
    step = trace_step(model, tokens, lambda batch: model(batch).sum())
    start, end = model[0](tokens)
    paths = Paths(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.25, 0.5]]))
    expected = model[1:](torch.stack([start.lerp(end, 0.25), start.lerp(end, 0.5)]))
    torch.testing.assert_close(step.along(paths), expected)


def test_reshaped_parameter_keeps_its_shape():
    model = nn.Linear(6, 4)
    inputs = torch.randn(4, 6)

    def predict(inputs):
        return model(inputs).view(len(inputs), 4) @ model.weight.view(4, 6)

    step = trace_step(model, inputs, lambda batch: F.mse_loss(predict(batch), batch))
    torch.testing.assert_close(step.along(MIDPOINTS), predict((inputs[:2] + inputs[2:]) / 2))


class FixedBatchLinear(nn.Linear):
    error_class = ValueError

    def forward(self, inputs):
        if len(inputs) != 4:
            raise self.error_class("expected 4 rows\nsecond line")
        return super().forward(inputs)


def test_replay_error_names_module_cause_and_location():
    model = FixedBatchLinear(6, 3)
    step = trace_step(model, torch.randn(4, 6), lambda batch: model(batch).sum())
    expected = (
        r"^Replaying FixedBatchLinear on other inputs raised ValueError \(expected 4 rows\) "
        r"at .*test_replay\.py:\d+\. .*Pass network="
    )
    with pytest.raises(UnsupportedModelError, match=expected):
        step.along(MIDPOINTS)


def test_out_of_memory_error_is_not_converted():
    model = FixedBatchLinear(6, 3)
    model.error_class = torch.OutOfMemoryError
    step = trace_step(model, torch.randn(4, 6), lambda batch: model(batch).sum())
    with pytest.raises(torch.OutOfMemoryError):
        step.along(MIDPOINTS)

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.bounds import compute_kl_bound
from nflkit.certification.evaluation import evaluate_losses
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.losses import SmoothedLogLoss, ZeroOneLoss


class ClippedDistance:
    def get_range(self, output_count):
        return 0.0, 2.0

    def score_batch(self, outputs, targets):
        return (outputs - targets).abs().sum(1)

    def compute_losses(self, scores, targets, output_count):
        return scores.clamp(max=2)


def sum_loss(loss, outputs, targets):
    data = EvaluationSet.from_data(TensorDataset(outputs, targets), batch_size=2)
    return evaluate_losses(nn.Linear(1, 1), lambda _, inputs: inputs, data, [loss]).totals[0]


def test_regression_loss_is_evaluated_on_vector_targets():
    targets = torch.tensor([[0.25, 0.25], [0, -1], [7, 0]])
    assert sum_loss(ClippedDistance(), torch.zeros(3, 2), targets) == 0.5 + 1 + 2


def test_bound_is_scaled_to_range_of_loss():
    bound = BoundConfig("untrained").compute_loss_bound(ClippedDistance(), 2, 0.5, 1000, 1000, 40)
    assert bound == pytest.approx(2 * compute_kl_bound(0.25, 1000, 40, 0.05))


@pytest.mark.parametrize("loss", [ZeroOneLoss(), SmoothedLogLoss(0.1)])
@pytest.mark.parametrize("logits", [[[99.0]], [[0.0, 99, 0]]])
def test_confident_predictions_attain_range_of_loss(loss, logits):
    outputs = torch.tensor(logits)
    extremes = [sum_loss(loss, outputs, torch.tensor([label])) for label in (1, 0)]
    assert extremes == pytest.approx(loss.get_range(outputs.shape[1]))

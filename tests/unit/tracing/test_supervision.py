import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers.traced_steps import trace_step

CLASS_WEIGHTS = torch.tensor([1.0, 4.0, 9.0])
LABELS = torch.tensor([2, 0, 1, 2])
MASK = torch.tensor([1.0, 0.0, 1.0, 0.0])
MULTI_HOT = torch.tensor([[1.0, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]])


def trace_loss(loss_fn, target):
    model = nn.Linear(5, 3)
    return trace_step(model, (torch.randn(4, 5), target), lambda batch: loss_fn(model(batch[0]), batch[1]))


def compute_unreduced_loss(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


@pytest.mark.parametrize(
    ("loss_fn", "target", "expected"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), LABELS, [9, 1, 4, 9]),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=2), LABELS, [0, 1, 4, 0]),
        (F.cross_entropy, torch.tensor([2, -100, 1, 0]), [1, 0, 1, 1]),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), torch.tensor([[0.5, 0.5, 0]] * 4), [2.5] * 4),
        (lambda x, y: (CLASS_WEIGHTS[y] * compute_unreduced_loss(x, y)).mean(), LABELS, [9, 1, 4, 9]),
        (lambda x, y: (compute_unreduced_loss(x, y) * MASK).sum() / MASK.sum(), LABELS, [2, 0, 2, 0]),
        (
            nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS),
            MULTI_HOT,
            [[1, 1, 9], [1, 4, 1], [1] * 3, [1, 4, 1]],
        ),
        (nn.BCEWithLogitsLoss(CLASS_WEIGHTS), MULTI_HOT, [[1, 4, 9]] * 4),
    ],
)
def test_target_weights_match_loss(loss_fn, target, expected):
    torch.testing.assert_close(trace_loss(loss_fn, target).target_weights, torch.tensor(expected).float())


@pytest.mark.parametrize(
    ("loss_fn", "target"),
    [
        (F.cross_entropy, LABELS),
        (lambda x, y: compute_unreduced_loss(x, y).mean(), LABELS),
        (F.binary_cross_entropy_with_logits, MULTI_HOT),
    ],
)
def test_uniform_loss_has_no_target_weights(loss_fn, target):
    assert trace_loss(loss_fn, target).target_weights is None


def test_label_smoothing_is_read_from_loss():
    assert trace_loss(nn.CrossEntropyLoss(label_smoothing=0.2), LABELS).label_smoothing == 0.2

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit import EDRegularizer
from nflkit.exceptions import SettingError
from nflkit.tracing.loss_registry import register_loss
from nflkit.tracing.step import Step, TracingOverrides
from nflkit.tracing.tracer import Tracer
from tests.helpers.module_styles import PlainModule, train_style
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, assert_matches_reference


def trace_loss(loss_fn, target):
    model = nn.Linear(4, 3)
    inputs = torch.randn(2, 4)
    tracer = Tracer(model, {"inputs": inputs, "other": target})
    step = Step(tracer, TracingOverrides())
    with tracer.record_step():
        loss_fn(model(inputs), target)
    return step


def compute_perceptron_loss(logits, labels):
    return (logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]).mean()


@pytest.mark.parametrize(
    ("loss_fn", "target", "expected_outputs", "expected_anchors"),
    [
        (nn.MultiMarginLoss(), [2, 0], "softmax", [[2, 0]]),
        (F.soft_margin_loss, [[1.0, -1, -1], [-1, 1, 1]], "sigmoid", [[[1, 0, 0], [0, 1, 1]]]),
        (F.multilabel_soft_margin_loss, [[1.0, 0, 0], [0, 1, 1]], "sigmoid", [[[1, 0, 0], [0, 1, 1]]]),
        (F.multilabel_margin_loss, [[0, -1, 2], [2, 1, -1]], "sigmoid", [[[1, 0, 0], [0, 1, 1]]]),
        (nn.KLDivLoss(reduction="batchmean"), [[1.0, 0, 0], [0, 1, 0]], "softmax", []),
        (lambda scores, target: F.ctc_loss(scores, target, (2,), (1,)), [1], "softmax", []),
    ],
)
def test_classification_loss_is_not_regression(loss_fn, target, expected_outputs, expected_anchors):
    step = trace_loss(loss_fn, torch.tensor(target))
    assert not step.is_regression
    assert step.readout.outputs == expected_outputs
    assert [anchors.tolist() for _, anchors in step.targets] == expected_anchors


def test_unregistered_loss_is_regression():
    assert trace_loss(compute_perceptron_loss, torch.tensor([2, 0])).is_regression


def test_registered_loss_matches_reference_penalty():
    perceptron_loss = register_loss(compute_perceptron_loss, "softmax")

    class Perceptron(PlainModule):
        def compute_loss(self, batch):
            return perceptron_loss(self.net(batch[0]), labels=batch[1])

    actual = train_style(Perceptron, callbacks=[EDRegularizer(**REGULARIZER_OPTIONS)])
    assert_matches_reference(actual, train_style(Perceptron, penalized=True), train_style(Perceptron))


def test_unknown_outputs_are_rejected():
    with pytest.raises(SettingError, match="Did you mean 'softmax'"):
        register_loss(compute_perceptron_loss, "sofmax")

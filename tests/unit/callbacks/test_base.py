"""Invariants that hold for every exported callback."""

import copy

import lightning.pytorch
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torchmetrics import SumMetric

import nflkit
from nflkit import ASAM, SAM, EDMonitor, EDRegularizer, JacobianRegularizer, Regularizer
from tests.helpers.mlp_modules import MLPModule, assert_same_weights, fit_module, train_mlp

CLASSES_WITH_OTHER_REQUIREMENTS = (
    Regularizer,
    nflkit.CutMix,
    nflkit.SubspaceCompression,
    nflkit.SparseCompression,
    nflkit.PACBayesBound,
)
EXPORTED = [getattr(nflkit, name) for name in dir(nflkit)]
CALLBACK_CLASSES = [
    cls
    for cls in EXPORTED
    if isinstance(cls, type)
    and issubclass(cls, lightning.pytorch.Callback)
    and cls not in CLASSES_WITH_OTHER_REQUIREMENTS
]


@pytest.mark.parametrize("cls", CALLBACK_CLASSES)
def test_callback_changes_weights_unless_monitor_or_compiler(cls):
    callback = EDRegularizer(0.8) if cls is EDRegularizer else cls()  # the default adapts to the task
    differs = not torch.equal(train_mlp(callback).net[0].weight, train_mlp().net[0].weight)
    assert differs == (cls not in (EDMonitor, nflkit.SharpnessMonitor, nflkit.StepCompiler))


@pytest.mark.parametrize("cls", CALLBACK_CLASSES)
@pytest.mark.parametrize("raises_error", [False, True])
def test_callback_restores_module_after_fit(cls, raises_error):
    def raise_error(*args):
        raise ZeroDivisionError

    module = MLPModule(lr=0.0)
    module.net.append(nn.BatchNorm1d(3).eval())
    before = [
        (submodule.training, set(vars(submodule)), len(submodule._forward_hooks))
        for submodule in module.net.modules()
    ]
    weights = copy.deepcopy(list(module.parameters()))
    if raises_error:
        with pytest.raises(ZeroDivisionError):
            fit_module(module, [cls(), LambdaCallback(on_before_backward=raise_error)])
    else:
        fit_module(module, [cls()])
    assert [
        (submodule.training, set(vars(submodule)), len(submodule._forward_hooks))
        for submodule in module.net.modules()
    ] == before
    assert not {"training_step", "forward", "log", "manual_backward"} & set(vars(module))
    torch.testing.assert_close(list(module.parameters()), weights, atol=0, rtol=0)


@pytest.mark.parametrize("cls", [EDRegularizer, JacobianRegularizer, EDMonitor])
def test_callback_preserves_batchnorm_statistics_and_rng_state(cls):
    actual = train_mlp(EDRegularizer(0.8) if cls is EDRegularizer else cls(), lr=0.0)
    rng_state = torch.get_rng_state()
    assert_same_weights(actual, train_mlp(lr=0.0))
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "callback", [EDRegularizer(weight=0), JacobianRegularizer(weight=0), SAM(rho=0), EDMonitor()]
)
def test_callback_with_zero_weight_is_bit_identical_to_no_callback(callback):
    assert_same_weights(train_mlp(callback), train_mlp())


@pytest.mark.parametrize("cls", CALLBACK_CLASSES)
def test_extra_forward_passes_do_not_modify_user_state(cls):
    class StatefulModule(MLPModule):
        def __init__(self, lr):
            super().__init__(lr=lr)
            self.example_counter = SumMetric()
            self.random_values = []
            self.register_buffer("step_count", torch.zeros(()))

        def forward(self, x):
            self.example_counter.update(len(x))
            return (self.net(x), x) if self.training else self.net(x)

        def compute_loss(self, batch):
            if cls not in (SAM, ASAM):  # these run the whole step twice
                self.random_values.append(np.random.rand())
                self.step_count += 1
            logits, _ = self(batch.pop(0))
            return F.cross_entropy(logits, batch[0])

    modules = []
    for callbacks in ([cls()], []):
        np.random.seed(0)
        modules.append(train_mlp(*callbacks, cls=StatefulModule))
    actual, expected = (
        (module.example_counter.compute(), module.random_values, module.step_count) for module in modules
    )
    assert actual == expected

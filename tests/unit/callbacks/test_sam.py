import copy

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.nn import functional as F

from nflkit import ASAM, SAM, InputError
from tests.helpers.mlp_modules import (
    ManualMLPModule,
    MLPModule,
    assert_same_weights,
    create_mlp_loader,
    train_mlp,
)


@pytest.mark.parametrize("cls", [SAM, ASAM])
def test_sam_matches_two_step_definition_with_accumulation(cls):
    actual = train_mlp(cls(0.3), max_epochs=1, accumulate_grad_batches=2)
    torch.manual_seed(0)
    net = MLPModule().net
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for index, (x, y) in enumerate(create_mlp_loader()):
        gradients = torch.autograd.grad(F.cross_entropy(net(x), y), list(net.parameters()))
        scales = [p.detach().abs() + 0.01 if cls is ASAM else 1 for p in net.parameters()]
        norm = sum((s * g).square().sum() for s, g in zip(scales, gradients, strict=True)).sqrt()
        perturbed_state = {
            name: p + 0.3 * s * s * g / norm
            for (name, p), s, g in zip(net.named_parameters(), scales, gradients, strict=True)
        }
        perturbed_state |= {name: buffer.clone() for name, buffer in net.named_buffers()}
        (F.cross_entropy(torch.func.functional_call(net, perturbed_state, x), y) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(actual.net, net, 1e-5)


def test_sam_rejects_manual_optimization():
    with pytest.raises(InputError, match="automatic optimization"):
        train_mlp(SAM(), cls=ManualMLPModule)


def test_sam_leaves_batchnorm_epoch_of_weight_averaging_unperturbed():
    averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
    module = train_mlp(SAM(), averaging, max_epochs=3)
    expected = copy.deepcopy(module.net)
    torch.optim.swa_utils.update_bn(create_mlp_loader(), expected)
    torch.testing.assert_close(module.net.state_dict(), expected.state_dict())

import pytest
import torch
from torch import nn

from nflkit import JacobianRegularizer
from tests.helpers.mlp_modules import MLPModule, create_mlp_loader, fit_module
from tests.helpers.module_styles import Tokens, train_style
from tests.helpers.reference_penalty import create_loader


def test_penalty_of_linear_map_is_half_its_squared_norm():
    module = MLPModule(lr=0.0)
    module.net = nn.Linear(5, 3)
    batches = create_loader(create_mlp_loader(4000).dataset, 4000)
    estimate = fit_module(module, [JacobianRegularizer()], batches=batches).callback_metrics[
        "penalty/jacobian"
    ]
    assert estimate.item() == pytest.approx(module.net.weight.square().sum().item() / 2, rel=0.03)


def test_penalty_applies_through_attention_and_embeddings():
    assert not torch.equal(
        train_style(Tokens, callbacks=[JacobianRegularizer(1.0)])["head.weight"],
        train_style(Tokens)["head.weight"],
    )

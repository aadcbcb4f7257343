import subprocess
import sys

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn import functional as F

from nflkit import Regularizer, ed_loss
from nflkit.exceptions import SettingError
from nflkit.tracing.regularized_loss import EDRegularizedLoss
from tests.helpers.module_styles import (
    Checkpointed,
    HuggingFace,
    NamedLayer,
    PlainModule,
    Regression,
    Tokens,
    TokensTransposedInside,
    Variational,
    create_mlp,
    train_style,
)
from tests.helpers.project_paths import PROJECT_ROOT
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, assert_matches_reference, create_loader


@pytest.mark.parametrize(
    ("cls", "compute_penalty"),
    [
        (TokensTransposedInside, lambda module, batch: ed_loss(module, *batch, num_paths=4)),
        (
            HuggingFace,
            lambda module, batch: ed_loss(
                module.model,
                {key: batch[key] for key in ("input_ids", "attention_mask")},
                batch["labels"],
                num_paths=4,
            ),
        ),
        (
            NamedLayer,
            lambda module, batch: ed_loss(
                nn.Sequential(module.lookup, module.net), *batch, num_paths=4, layer="0"
            ),
        ),
    ],
)
def test_token_loss_matches_reference_penalty(cls, compute_penalty):
    class FunctionRegularizer(Regularizer):
        stored_name = "EDRegularizer"  # samples the paths of the reference

        def penalty(self, step):
            return compute_penalty(step.module, step.batch)

    callback = FunctionRegularizer(*(REGULARIZER_OPTIONS[key] for key in ("weight", "start", "ramp")))
    actual = train_style(cls, callbacks=[callback])
    assert_matches_reference(actual, train_style(cls, penalized=True), train_style(cls))


def test_language_model_loss_takes_softmax_over_last_axis():
    network = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    tokens, labels = torch.randint(7, (2, 8, 5))
    torch.manual_seed(0)
    actual = ed_loss(network, tokens, labels)
    torch.manual_seed(0)
    expected = ed_loss(lambda points: network[1:](points).mT, network[0](tokens), labels)
    torch.testing.assert_close(actual, expected)


def test_single_token_sequence_has_zero_loss():
    assert ed_loss(nn.EmbeddingBag(7, 3), torch.randint(7, (1, 5))) == 0


def test_mapping_requires_module():
    with pytest.raises(SettingError, match=r"network: must be an nn\.Module .* got function"):
        ed_loss(lambda x: x, {"x": torch.randn(4, 2)})


def test_loss_compiles_without_graph_breaks():
    torch.compiler.reset()
    arguments = create_mlp(), torch.randn(8, 6), torch.randint(3, (8,))
    torch.manual_seed(0)
    actual = torch.compile(ed_loss, fullgraph=True, backend="eager")(*arguments)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, ed_loss(*arguments))


def test_loss_imports_neither_lightning_nor_torchmetrics():
    code = (
        "import sys, torch; from nflkit import ed_loss; "
        "ed_loss(torch.nn.EmbeddingBag(7, 3), torch.randint(7, (4, 5))).backward(); "
        "print(sorted({'lightning', 'pytorch_lightning', 'torchmetrics'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT_ROOT, text=True).strip() == "[]"


@pytest.mark.parametrize("cls", [PlainModule, Regression, Variational, Tokens, Checkpointed])
def test_plain_loop_matches_reference_penalty(cls):
    torch.manual_seed(0)
    module = cls()
    loader = create_loader([module.create_example() for _ in range(24)])
    optimizer = module.configure_optimizers()
    regularized_loss = EDRegularizedLoss(module, module.compute_loss, 6, **REGULARIZER_OPTIONS)
    for batch_index, batch in enumerate(batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        regularized_loss(batch, batch_index).backward()
        optimizer.step()
    assert_matches_reference(module.state_dict(), train_style(cls, penalized=True), train_style(cls))


def test_fabric_wrapper_does_not_change_gradient():
    batch = torch.randn(8, 6), torch.randint(3, (8,))

    def compute_gradient(wrap, weight):
        torch.manual_seed(0)
        model = create_mlp()
        wrapped = wrap(model)
        regularized_loss = EDRegularizedLoss(
            model, lambda batch: F.cross_entropy(wrapped(batch[0]), batch[1]), 10, weight
        )
        regularized_loss(batch, 9).backward()
        return dict(enumerate(parameter.grad for parameter in model.parameters()))

    fabric = Fabric(accelerator="cpu", devices=1)
    assert_matches_reference(
        compute_gradient(fabric.setup, 1.0),
        compute_gradient(nn.Sequential, 1.0),
        compute_gradient(fabric.setup, 0.0),
    )


def test_loss_has_no_penalty_without_gradients():
    model = nn.Linear(6, 3)
    batch = torch.randn(8, 6), torch.randint(3, (8,))
    regularized_loss = EDRegularizedLoss(
        model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), 10, 0.8
    )
    with torch.no_grad():
        assert regularized_loss(batch, 9) == F.cross_entropy(model(batch[0]), batch[1])

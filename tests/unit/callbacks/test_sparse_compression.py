import math

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nflkit
from nflkit import InputError, PACBayesBound, SparseCompression
from tests.helpers import create_quiet_trainer, load_events
from tests.helpers.sparse_heads import SequentialModule, create_sparse_problem


def fit_sparse_head(module, inputs, labels, compression=None, epochs=1, **options):
    bound = PACBayesBound("untrained", **options)
    callbacks = [compression or SparseCompression(rounds=8), bound]
    create_quiet_trainer(max_epochs=epochs, callbacks=callbacks).fit(
        module, DataLoader(TensorDataset(inputs, labels), 128, shuffle=True)
    )
    return bound


def count_head_errors(module, inputs, labels):
    return int((module(inputs).argmax(1) != labels).sum())


@pytest.mark.parametrize("epochs", [0, 3])
def test_search_certifies_true_sparse_head(epochs):
    torch.manual_seed(0)
    inputs, labels = create_sparse_problem(3000)
    module = SequentialModule(nn.Linear(40, 3))
    compression = SparseCompression(rounds=8)
    certificate = fit_sparse_head(module, inputs, labels, compression, epochs).certificate
    assert module.layers[0].weight.nonzero().tolist() == [[c, 2 * c + k] for c in range(3) for k in range(2)]
    assert certificate.errors == count_head_errors(module, inputs, labels) < 30
    assert (
        certificate.bound
        == nflkit.occam_bound(certificate.errors, 3000, 8 * len(compression.message) + 32)
        < 0.05
    )
    assert certificate.majority_error == 1 - labels.bincount().max().item() / 3000
    assert (
        nflkit.verify("certificate", TensorDataset(inputs, labels), SequentialModule(nn.Linear(40, 3)))
        == certificate
    )


def test_random_labels_are_incompressible():
    torch.manual_seed(0)
    bound = fit_sparse_head(
        SequentialModule(nn.Linear(40, 4)),
        create_sparse_problem(1000, seed=1)[0],
        torch.randint(4, (1000,)),
        compress_labels=True,
    )
    assert bound.certificate.bound > 0.75
    assert bound.label_code.uniform_bits == 2000 and bound.label_code.log10_p == 0


def test_unbalanced_random_labels_are_not_significant():
    torch.manual_seed(0)
    labels = (torch.rand(3000) < 0.1).long()
    module = SequentialModule(nn.Linear(4, 2))
    code = fit_sparse_head(module, torch.randn(3000, 4), labels, compress_labels=True).label_code
    assert code.log10_p == 0


def test_label_bits_equal_cross_entropy():
    torch.manual_seed(0)
    inputs, labels = create_sparse_problem(3000)
    module = SequentialModule(nn.Linear(40, 3))
    labels[::10] = 0
    bound = fit_sparse_head(module, inputs, labels, compress_labels=True)
    probabilities = 0.99 * module(inputs).softmax(1)[range(3000), labels] + 0.01 / 3
    code = bound.label_code
    assert code.label_bits == pytest.approx(-probabilities.log2().sum().item(), abs=3)
    order_count = math.factorial(3000) // math.prod(map(math.factorial, labels.bincount().tolist()))
    assert code.log10_p == pytest.approx(
        math.log10(2) * (bound.certificate.bits + code.label_bits) - math.log10(order_count)
    )


def test_backbone_is_frozen_and_evaluated_about_once_per_example():
    torch.manual_seed(0)
    inputs, labels = create_sparse_problem(20_000)
    batch_sizes = []
    module = SequentialModule(nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 50), nn.Linear(50, 3))
    module.layers[2].register_forward_hook(lambda _, given, result: batch_sizes.append(len(result)))
    before = {name: tensor.clone() for name, tensor in module.layers[:3].state_dict().items()}
    certificate = fit_sparse_head(
        module, inputs, labels, SparseCompression(rounds=2), compress_labels=True
    ).certificate
    assert sum(batch_sizes) < 1.7 * 20_000
    torch.testing.assert_close(module.layers[:3].state_dict(), before, atol=0, rtol=0)
    assert (certificate.n, certificate.errors) == (20_000, count_head_errors(module, inputs, labels))


def test_search_logs_documented_metrics():
    logger = TensorBoardLogger("logs")
    callbacks = [SparseCompression(rounds=3, max_weights=4), PACBayesBound("untrained")]
    create_quiet_trainer(max_epochs=0, callbacks=callbacks, logger=logger).fit(
        SequentialModule(nn.Linear(40, 3)), DataLoader(TensorDataset(*create_sparse_problem(1000)), 128)
    )
    logger.finalize("success")
    events = load_events(logger.log_dir)
    metrics = {
        tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"] if tag.startswith("search/")
    }
    assert set(metrics) == {"search/bound", "search/error", "search/bits", "search/weights"}
    assert metrics["search/error"] < metrics["search/bound"] < 1
    assert metrics["search/weights"] == 4 < metrics["search/bits"]


def test_subsampled_search_with_max_weights_is_evaluated_on_all_examples():
    inputs, labels = create_sparse_problem(3000)
    module = SequentialModule(nn.Linear(40, 3, bias=False))
    certificate = fit_sparse_head(
        module, inputs, labels, SparseCompression(5, max_weights=4, memory_gb=1e-4)
    ).certificate
    assert (certificate.n, certificate.errors) == (3000, count_head_errors(module, inputs, labels))
    assert module.layers[0].weight.count_nonzero() == 4


def test_single_logit_head_is_binary_classifier():
    torch.manual_seed(0)
    inputs, labels = create_sparse_problem(2000, class_count=2)
    module = SequentialModule(nn.Linear(40, 1), nn.Flatten(0))
    certificate = fit_sparse_head(module, inputs, labels).certificate
    assert certificate.errors == int(((module(inputs) > 0) != labels).sum()) < 40


def test_search_accepts_constant_and_duplicate_features():
    inputs, labels = create_sparse_problem(500)
    for features, limit in [(torch.ones(500, 5), 1), (inputs[:, :6].repeat(1, 20) * 1000, 0.3)]:
        torch.manual_seed(0)
        assert (
            fit_sparse_head(
                SequentialModule(nn.Linear(features.shape[1], 3)), features, labels
            ).certificate.bound
            < limit
        )


@pytest.mark.parametrize(
    ("create_layers", "expected"),
    [
        (lambda: [nn.Linear(40, 3), nn.Tanh()], "must be what layers.0 returns"),
        (lambda: [nn.Linear(40, 3), nn.ReLU(inplace=True)], "must be what layers.0 returns"),
        (lambda: [nn.Linear(40, 40)] * 2, "shares its weights"),
        (lambda: [nn.LayerNorm(40)], "ends in an nn.Linear"),
        (lambda: [nn.Linear(40, 2)], "Labels must be from 0 to 1"),
    ],
)
def test_unsupported_head_is_rejected(create_layers, expected):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=expected):
        fit_sparse_head(SequentialModule(*create_layers()), *create_sparse_problem(200))


def test_missing_pac_bayes_bound_is_rejected():
    with pytest.raises(InputError, match="needs a PACBayesBound"):
        create_quiet_trainer(callbacks=[SparseCompression()]).fit(
            SequentialModule(nn.Linear(40, 3)), DataLoader(TensorDataset(*create_sparse_problem(9)))
        )

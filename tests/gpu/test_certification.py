"""Error counts and the sparse search on a GPU, compared with the CPU."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nflkit
from nflkit import InputError
from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.evaluation import call_module, count_errors, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.head_features import HeadFeatures
from nflkit.compression.sparse.approximation import QuadraticApproximation
from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import Objective
from nflkit.compression.sparse.search import SparseSearch
from tests.helpers import run_python
from tests.helpers.sparse_heads import create_sparse_problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3)).eval()


@pytest.fixture
def allow_tf32():
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(precision)


def create_data(inputs, labels):
    return EvaluationSet.from_data(TensorDataset(inputs, labels), batch_size=50)


def create_objective(device, class_count=3, has_bias=True):
    inputs, labels = create_sparse_problem(3000, class_count)
    shape = HeadShape(class_count, 40, has_bias)
    return Objective(inputs.T.contiguous().to(device), labels.to(device), shape)


def count_synchronizations(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_counts_match_cpu(module, allow_tf32):
    inputs, labels = create_sparse_problem(1030)
    inputs[7] = torch.nan
    data = create_data(inputs, labels)
    expected = count_errors(module, call_module, data, smoothing=0.1)
    actual = count_errors(module.cuda(), call_module, data, smoothing=0.1)
    assert actual.log_loss == pytest.approx(expected.log_loss, abs=1e-6)
    assert replace(actual, log_loss=None) == replace(expected, log_loss=None)


@pytest.mark.parametrize(
    ("layer_type", "arguments", "shape"),
    [(nn.Linear, (512, 256), (256, 512)), (nn.Conv2d, (64, 64, 3), (32, 64, 16, 16))],
)
def test_layers_use_float32_when_tf32_is_allowed(layer_type, arguments, shape, allow_tf32):
    torch.manual_seed(0)
    layer = layer_type(*arguments)
    inputs = torch.randn(shape)
    expected = layer.double()(inputs.double()).float()
    with use_float32_inference(layer.float().cuda()):
        actual = layer(inputs.cuda()).cpu()
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("label_dtype", "limit"), [(torch.int64, 1), (torch.float32, 3)])
def test_counting_does_not_synchronize_for_each_batch(module, label_dtype, limit, use_cache):
    inputs, labels = create_sparse_problem(2000)
    data = create_data(inputs, labels.to(label_dtype))
    predict = HeadFeatures(call_module, "2", data).compute_logits if use_cache else call_module
    count_errors(module.cuda(), call_module, data, smoothing=0.1)  # initializes CUDA's libraries
    for _ in range(2):  # the second pass reads the cache
        assert 1 <= count_synchronizations(lambda: count_errors(module, predict, data, 0.1)) <= limit


@pytest.mark.parametrize("index", [0, 170])
@pytest.mark.parametrize(
    ("label", "message"), [(3, "from 0 to 2"), (-1, "from 0 to 2"), (0.5, "one class index")]
)
def test_invalid_label_is_rejected_in_any_batch(module, label, message, index):
    labels = [0] * 200
    labels[index] = label
    with pytest.raises(InputError, match=message):
        count_errors(
            module.cuda(), call_module, create_data(create_sparse_problem(200)[0], torch.tensor(labels)), 0.1
        )


def test_quadratic_approximation_matches_cpu():
    def compute_approximation(device):
        objective = create_objective(device)
        weight_indices = torch.tensor([14, 0, 7, 3])
        head = objective.create_head(weight_indices, torch.tensor([0.0, 0.1, -0.1, 0.5, 0.4, 0.6, -0.3]))
        assert head.logits.device.type == device
        approximation = QuadraticApproximation(objective, head)
        return (
            head.logits.cpu(),
            objective.compute_loss(head),
            *approximation.compute_derivatives(weight_indices),
            approximation.estimate_loss_reductions(),
        )

    torch.testing.assert_close(
        compute_approximation("cuda"), compute_approximation("cpu"), atol=1e-2, rtol=1e-3
    )


@pytest.mark.parametrize(("class_count", "has_bias"), [(2, True), (3, False), (5, True)])
def test_search_bound_matches_cpu(class_count, has_bias):
    def run_search(device):
        objective = create_objective(device, class_count, has_bias)
        search = SparseSearch(
            objective, lambda error, bits: BoundConfig("untrained").estimate_bound(error, 3000, bits), 1000
        )
        list(search.run_rounds(8))
        return search.evaluate_message(search.select_best_message()).bound

    assert run_search("cuda") == pytest.approx(run_search("cpu"), abs=0.01)


@pytest.mark.parametrize("recipe", ["certify_images", "certify_table"])
def test_sparse_certificate_from_gpu_verifies_on_cpu(recipe, monkeypatch):
    devices = []

    def record_device(features, *args):
        devices.append(features.device.type)
        return Objective(features, *args)

    monkeypatch.setattr("nflkit.certification.head_search.Objective", record_device)
    overrides = {"trainer.accelerator": "cuda", "callbacks.compression.rounds": 10}
    certificate = nflkit.fit(recipe, "run", overrides).certificate
    assert devices == ["cuda"]
    assert certificate.empirical_error < certificate.bound < certificate.majority_error

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run_python("-m", "nflkit", "verify", "run", "--data=sample")
    assert result.returncode == 0, result.stderr
    assert f"n = {certificate.n:,}" in result.stdout

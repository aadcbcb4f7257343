"""Capture and replay under emulated CUDA graphs. `tests/gpu` repeats the comparisons on real ones."""

import pytest
import torch

from nflkit import StepCompiler
from nflkit.capture.graphs import MAX_GRAPH_COUNT, WARMUP_CALL_COUNT, GraphedFunction
from tests.helpers.capture_cases import CASES, assert_same_training, train_case
from tests.helpers.emulated_graphs import emulate_cuda_graphs

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def emulate_graphs(monkeypatch):
    emulate_cuda_graphs(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_replayed_step_ends_at_the_weights_of_the_traced_step(name):
    compiler = StepCompiler(True)
    actual = train_case(CASES[name], compiler)
    assert compiler.captured_step.gradient_function.graphed.replay_count > 15
    assert compiler.captured_step.update_function.graphed.replay_count > 5
    assert_same_training(CASES[name], actual, train_case(CASES[name], traced=True))


def test_replay_ignores_python_state():
    factors = iter(range(1, 10))
    function = GraphedFunction(lambda values: values * next(factors), CPU)
    assert [function(torch.ones(())).item() for _ in range(5)] == [1, 2, 3, 3, 3]


def test_changed_constant_is_captured_again():
    function = GraphedFunction(torch.mul, CPU)
    factors = [2] * 4 + [5] * 4 + [2]
    assert [function(torch.ones(()), factor).item() for factor in factors] == factors


def test_each_call_executes_once_and_graph_count_is_bounded():
    total = torch.zeros(())
    function = GraphedFunction(lambda values: total.add_(values.sum()), CPU)
    sizes = [size for size in range(1, 13) for _ in range(5)]
    for size in sizes:
        function(torch.ones(size))
    assert total.item() == sum(sizes)
    assert function.replay_count == (5 - WARMUP_CALL_COUNT) * MAX_GRAPH_COUNT


def test_failed_capture_falls_back_to_eager_calls():
    function = GraphedFunction(lambda value: value * value.item(), CPU)
    assert [function(torch.tensor(float(index))).item() for index in range(5)] == [0, 1, 4, 9, 16]
    assert not function.enabled

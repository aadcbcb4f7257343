"""CPU tests of the captured step. `tests/gpu` tests its replay as CUDA graphs."""

import logging
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import nflkit
from nflkit import SAM, Classifier, EDRegularizer, InputError, JacobianRegularizer, Mixup, StepCompiler
from nflkit.capture.loss import PenaltyInputs, PenaltyPlan, compute_step_loss, is_mode_independent
from nflkit.capture.regions import find_outermost_networks, find_repeated_blocks
from nflkit.capture.task import find_custom_code
from nflkit.functional.degree_penalty import DegreePenalty
from nflkit.functional.readout import Readout
from nflkit.tracing.tracer import Tracer
from tests.helpers import TinyNet, run_python
from tests.helpers.capture_cases import (
    CASES,
    Case,
    assert_same_training,
    create_classifier,
    create_mlp,
    create_penalty,
    get_weights,
    train_case,
)
from tests.helpers.mlp_modules import MLPModule, fit_module

PENALIZED_CASES = [name for name, case in CASES.items() if case.create_callbacks is create_penalty]


@pytest.fixture
def skip_inductor():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def recorded_tracers(monkeypatch):
    tracers = []
    record = Tracer.record_step
    monkeypatch.setattr(Tracer, "record_step", lambda tracer: tracers.append(tracer) or record(tracer))
    return tracers


@pytest.mark.parametrize("name", CASES)
def test_captured_step_matches_traced_step(name, skip_inductor):
    compiler = StepCompiler(True)
    actual = train_case(CASES[name], compiler)
    assert compiler.captured_step is not None
    assert_same_training(CASES[name], actual, train_case(CASES[name], traced=True))


@pytest.mark.parametrize("name", PENALIZED_CASES)
def test_built_in_task_is_traced_once(name, recorded_tracers):
    actual = train_case(CASES[name])
    assert len(recorded_tracers) == 1
    assert_same_training(CASES[name], actual, train_case(CASES[name], traced=True))
    assert len(recorded_tracers) > 10


def test_comparison_detects_a_missing_penalty():
    case = CASES["penalty"]
    with pytest.raises(AssertionError):
        assert_same_training(case, train_case(Case(case.create_task)), train_case(case))


def test_inductor_matches_eager_step():
    case = Case(create_mlp, partial(create_penalty, start=0))
    torch.compiler.reset()
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_same_training(case, train_case(case, StepCompiler(True)), train_case(case, traced=True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graph_count + 1


def test_auto_mode_leaves_the_step_eager():
    compiler = StepCompiler()
    actual = train_case(CASES["plain"], compiler, max_epochs=10)
    assert compiler.captured_step is None
    assert torch.equal(get_weights(actual), get_weights(train_case(CASES["plain"], max_epochs=10)))


@pytest.mark.parametrize("callback_class", [Mixup, SAM, JacobianRegularizer])
def test_callback_that_requires_tracing_prevents_capture(callback_class, skip_inductor, caplog):
    case = Case(create_mlp, lambda: [callback_class()])
    with caplog.at_level(logging.INFO, "lightning.pytorch.nflkit"):
        logging.getLogger("lightning.pytorch.nflkit").addHandler(caplog.handler)
        actual = train_case(case, StepCompiler(True))
        logging.getLogger("lightning.pytorch.nflkit").removeHandler(caplog.handler)
    assert f"{callback_class.__name__} has to trace each step" in caplog.text
    assert_same_training(case, actual, train_case(case))


def test_unused_parameter_prevents_capture(skip_inductor):
    def create_task():
        module, loader = create_mlp()
        module.network.unused = nn.Parameter(torch.ones(3))
        return module, loader

    compiler = StepCompiler(True)
    module = train_case(Case(create_task), compiler)
    assert compiler.captured_step is None
    assert module.network.unused.tolist() == [1, 1, 1]


def test_overridden_training_step_runs_in_every_batch(skip_inductor):
    class CountingClassifier(Classifier):
        call_count = 0

        def training_step(self, batch):
            self.call_count += 1
            return super().training_step(batch)

    case = Case(lambda: (CountingClassifier("mlp", 3, (3, 16, 16)), create_mlp()[1]), create_penalty)
    assert train_case(case, StepCompiler(True)).call_count == 4 * 7


def test_custom_module_is_compiled_only_during_fit(skip_inductor):
    compiled = []
    module = MLPModule()
    record = LambdaCallback(on_train_epoch_end=lambda *_: compiled.append(module.net._compiled_call_impl))
    fit_module(module, [StepCompiler(True), record])
    assert all(compiled) and "_compiled_call_impl" not in vars(module.net)


def test_optimizer_and_parameters_are_restored_after_fit(skip_inductor):
    module = train_case(CASES["adamw"], StepCompiler(True))
    optimizer = module.trainer.optimizers[0]
    assert {*module.parameters()} == {p for group in optimizer.param_groups for p in group["params"]}
    assert all(type(group["lr"]) is float and not group["capturable"] for group in optimizer.param_groups)
    optimizer.step()  # the captured update would require a closure


def test_callback_hooks_see_the_gradient_of_every_step(skip_inductor):
    def collect_norms(compiler):
        norms = []
        record = LambdaCallback(
            on_before_optimizer_step=lambda _, module, __: norms.append(module.network[1].weight.grad.norm())
        )
        train_case(CASES["accumulation"], compiler, [record])
        return torch.stack(norms)

    torch.testing.assert_close(collect_norms(StepCompiler(True)), collect_norms(None))


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return operation(*args, **(kwargs or {}))


def create_penalized_step(network, single_pass):
    module, loader = create_classifier(network)
    degree = DegreePenalty()
    plan = PenaltyPlan(degree, Readout("softmax", 1), True, 1.0, single_pass)
    return module, next(iter(loader)), PenaltyInputs(plan, degree.sample_paths(16, True), torch.tensor(0.5))


@pytest.mark.parametrize(("network", "single_pass"), [("vit", True), ("convnet", False)])
def test_step_reads_no_tensor_value_and_draws_no_random_number(network, single_pass):
    module, *arguments = create_penalized_step(network, single_pass)
    # Fake tensors have no values, so `item`, `nonzero` and data-dependent shapes raise.
    with FakeTensorMode(allow_non_fake_inputs=True) as fake_mode, OperationRecorder() as recorder:
        compute_step_loss(module, *tree_map_only(torch.Tensor, fake_mode.from_tensor, arguments))
    assert len(recorder.operations) > 50
    assert not [operation for operation in recorder.operations if "rand" in operation.name()]
    assert torch.ops.aten.uniform_.default not in recorder.operations


def test_penalized_step_has_no_graph_break():
    module, *arguments = create_penalized_step("vit", single_pass=True)
    actual = torch.compile(compute_step_loss, backend="eager", fullgraph=True)(module, *arguments)
    torch.testing.assert_close(actual, compute_step_loss(module, *arguments))


@pytest.mark.parametrize(
    ("network", "network_args", "expected"),
    [
        ("mlp", {}, True),
        ("vit", {}, True),
        ("convnet", {}, False),
        ("vit", {"drop_rate": 1e-9}, False),
        ("vit", {"drop_path_rate": 0.1}, False),
    ],
)
def test_single_pass_requires_a_network_without_batchnorm_or_dropout(network, network_args, expected):
    module, _ = create_classifier(network, network_args=network_args)
    assert is_mode_independent(module, torch.rand(2, 3, 16, 16)) == expected


def test_custom_code_is_found_in_modules_and_hooks():
    assert "TinyNet" in find_custom_code(Classifier(TinyNet(3)))
    module = Classifier("resnet18", 3)
    assert find_custom_code(module) is None
    module.network.layer1.register_forward_hook(print)
    assert find_custom_code(module) == "network.layer1 (Sequential) has hooks"


def test_transformer_is_compiled_by_block_and_convnet_whole():
    vit = Classifier("vit_tiny_patch16_224", 3)
    assert find_repeated_blocks(vit) == list(vit.network.blocks)
    resnet = Classifier("resnet18", 3)
    assert find_repeated_blocks(resnet) == []
    assert find_outermost_networks(resnet) == [resnet.network]


def test_invalid_mode_is_named_with_its_flag(recipe):
    with pytest.raises(InputError, match="--compile: must be auto, true or false, got 'always'"):
        nflkit.fit(recipe, overrides={"compile": "always"})


def test_compile_key_is_not_part_of_the_identity_of_a_run(recipe, skip_inductor):
    compiled = nflkit.fit(recipe, overrides={"compile": True, "callbacks.ed": "nflkit.EDRegularizer"})
    resumed = nflkit.fit(recipe, overrides={"compile": False, "callbacks.ed": "nflkit.EDRegularizer"})
    assert resumed.path == compiled.path


def test_two_penalties_are_both_applied():
    case = Case(create_mlp, lambda: [EDRegularizer(0.8), EDRegularizer(0.8, anchor=False)])
    assert torch.equal(get_weights(train_case(case)), get_weights(train_case(case, traced=True)))


def test_captured_step_matches_traced_step_under_ddp():
    process = run_python("-m", "tests.helpers.capture_ddp", "cpu", "gloo", 2)
    assert process.returncode == 0 and "All cases agree." in process.stdout, process.stderr


def test_dropout_that_a_callback_enables_later_stays_out_of_the_penalty():
    def enable_dropout(trainer, module):
        module.network.head_drop.p = 0.5

    case = CASES["penalty"]
    callbacks = [LambdaCallback(on_train_epoch_end=enable_dropout)]
    assert_same_training(
        case, train_case(case, None, callbacks), train_case(case, None, callbacks, traced=True)
    )

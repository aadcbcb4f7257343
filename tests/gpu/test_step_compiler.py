"""CUDA graphs against the traced, eager step on the same GPU."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from nflkit import Classifier, ImageData, StepCompiler
from nflkit.capture.graphs import MAX_GRAPH_COUNT, GraphedFunction
from tests.helpers import run_python
from tests.helpers.capture_cases import (
    CASES,
    Case,
    assert_same_training,
    create_mlp,
    create_penalty,
    train_case,
)

pytestmark = pytest.mark.usefixtures("exact_arithmetic")
DEVICE = torch.device("cuda", 0)
train_on_gpu = partial(train_case, accelerator="cuda", max_epochs=8)


@pytest.fixture
def skip_inductor():
    with torch.compiler.set_stance("force_eager"):
        yield


def count_replays(compiler):
    step = compiler.captured_step
    return step.gradient_function.graphed.replay_count, step.update_function.graphed.replay_count


@pytest.mark.parametrize("name", CASES)
def test_replayed_step_matches_traced_step(name, skip_inductor):
    compiler = StepCompiler(True)
    actual = train_on_gpu(CASES[name], compiler)
    gradient_replay_count, update_replay_count = count_replays(compiler)
    assert gradient_replay_count > 35 and update_replay_count > 15
    assert_same_training(CASES[name], actual, train_on_gpu(CASES[name], traced=True))


@pytest.mark.parametrize("name", ["penalty", "batchnorm"])
def test_compiled_replayed_step_matches_traced_step(name):
    compiler = StepCompiler(True)
    actual = train_on_gpu(CASES[name], compiler)
    assert min(count_replays(compiler)) > 35
    assert_same_training(CASES[name], actual, train_on_gpu(CASES[name], traced=True))


@pytest.mark.parametrize("name", ["adamw", "subspace"])
@pytest.mark.parametrize("accelerator", ["cuda", "cpu"])
def test_checkpoint_of_a_replayed_run_resumes(name, accelerator, skip_inductor):
    compiler = StepCompiler(True)
    checkpointer = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    expected = train_on_gpu(CASES[name], compiler, [checkpointer], enable_checkpointing=True)
    assert min(count_replays(compiler)) > 35
    actual = train_on_gpu(CASES[name], ckpt_path="epoch=5.ckpt", accelerator=accelerator)
    assert_same_training(CASES[name], actual, expected)


@pytest.mark.parametrize("create_callbacks", [create_penalty, CASES["subspace"].create_callbacks])
def test_replayed_steps_on_image_batches_do_not_synchronize(create_callbacks):
    def check_later_steps(trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 40 <= trainer.global_step < 50 else "default")

    def create_task():
        data = ImageData("sample", batch_size=64, augment=["crop", "flip"], val_fraction=0)
        return Classifier("mlp", 10, data.input_shape), data

    compiler = StepCompiler(True)
    checker = LambdaCallback(on_train_batch_end=check_later_steps)
    try:
        with torch.compiler.set_stance("force_eager"):
            train_on_gpu(Case(create_task, create_callbacks), compiler, [checker], max_steps=60)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(count_replays(compiler)) > 45


def test_network_that_synchronizes_runs_without_graphs():
    class Branching(nn.Linear):
        def forward(self, images):
            return super().forward(images.flatten(1)) * (2 if images.mean() > 0.5 else 1)

    case = Case(lambda: (Classifier(Branching(768, 3), optimizer="sgd", lr=1e-3), create_mlp()[1]))
    compiler = StepCompiler(True)
    with torch.compiler.set_stance("force_eager"):
        actual = train_on_gpu(case, compiler)
    assert count_replays(compiler)[0] == 0
    assert_same_training(case, actual, train_on_gpu(case))


def test_calls_beyond_max_graph_count_execute_once():
    total = torch.zeros((), device=DEVICE)
    function = GraphedFunction(lambda values: total.add_(values.sum()), DEVICE)
    sizes = [size for size in range(1, 13) for _ in range(5)]
    for size in sizes:
        function(torch.ones(size))
    assert total.item() == sum(sizes)
    assert function.replay_count == 3 * MAX_GRAPH_COUNT


def test_failed_capture_falls_back_to_eager_calls():
    def add_noise(values):
        noise = torch.rand_like(values)
        torch.cuda.synchronize()  # illegal in a capture, and not reported by the synchronization check
        return values + noise

    function = GraphedFunction(add_noise, DEVICE)
    results = [function(torch.full((1,), float(index))).item() for index in range(6)]
    assert [int(result) for result in results] == list(range(6))
    assert not function.enabled


@pytest.mark.parametrize(("backend", "process_count"), [("gloo", 2), ("nccl", 1)])
def test_replayed_step_matches_traced_step_under_ddp(backend, process_count):
    process = run_python("-m", "tests.helpers.capture_ddp", "cuda", backend, process_count)
    assert process.returncode == 0 and "All cases agree." in process.stdout, process.stderr[-3000:]

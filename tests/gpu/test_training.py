"""Training on a GPU, compared with the CPU. `make gpu` runs these with the benchmarks."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import nflkit
from nflkit import EDRegularizer, SubspaceCompression
from tests.helpers import run_python
from tests.helpers.mlp_modules import MLPModule, NetworkWrapper, fit_module

GPU = "cuda"
CALLBACKS = {
    "ed": lambda: EDRegularizer(0.8, start=0, ramp=0),
    "subspace": lambda: SubspaceCompression(20, quantized_share=0),
}


@pytest.mark.parametrize("create_callback", CALLBACKS.values(), ids=CALLBACKS)
def test_final_weights_match_cpu(create_callback):
    def train_on_accelerator(accelerator):
        torch.manual_seed(0)
        module = MLPModule()
        module.net[3].p = 0  # the devices draw different masks
        fit_module(module, [create_callback()], accelerator=accelerator, devices=1)
        return module.state_dict()

    torch.testing.assert_close(train_on_accelerator(GPU), train_on_accelerator("cpu"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("create_callback", CALLBACKS.values(), ids=CALLBACKS)
def test_steps_after_first_do_not_synchronize(create_callback):
    sync_checker = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: torch.cuda.set_sync_debug_mode(
            "error" if trainer.global_step else 0
        ),
        on_train_batch_end=lambda *_: torch.cuda.set_sync_debug_mode(0),
    )
    try:
        assert (
            fit_module(MLPModule(), [create_callback(), sync_checker], accelerator=GPU, devices=1).global_step
            == 8
        )
    finally:
        torch.cuda.set_sync_debug_mode(0)


def test_googlenet_vit_recipe_reaches_expected_accuracy():
    run = nflkit.fit("googlenet_vit", overrides={"trainer.accelerator": GPU, "trainer.devices": 1})
    assert run.results["mix"]["test/accuracy"] > 0.7


def test_subspace_certificate_from_gpu_verifies_on_cpu(monkeypatch):
    overrides = {
        "data.path": "sample",
        "trainer.max_epochs": 1,
        "trainer.accelerator": GPU,
        "trainer.devices": 1,
    }
    certificate = nflkit.fit("paper/certify_convnet", "run", overrides).certificate
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = run_python("-m", "nflkit", "verify", "run", "--data=sample")
    assert process.returncode == 0 and f"n = {certificate.n:,}" in process.stdout, process.stderr


def test_ppo_recipe_reaches_expected_return():
    overrides = {"trainer.max_epochs": 10, "trainer.accelerator": GPU, "trainer.devices": 1}
    assert nflkit.fit("ppo_cartpole", overrides=overrides).results["main"]["test/return"] > 100


@pytest.mark.parametrize("compiled_part", ["module", "network", "in_place"])
@pytest.mark.parametrize("accumulate_grad_batches", [1, 2])
def test_penalty_works_with_the_cuda_graphs_of_torch_compile(compiled_part, accumulate_grad_batches):
    def train(compiled):
        torch.manual_seed(0)
        module = MLPModule()
        module.net[3].p = 0  # compiled dropout draws other masks
        module.net = network = NetworkWrapper(module.net)
        fitted = module
        if compiled and compiled_part == "module":
            fitted = torch.compile(module, mode="reduce-overhead")
        elif compiled and compiled_part == "network":
            module.net = torch.compile(network, mode="reduce-overhead")
        elif compiled:
            network.compile(mode="reduce-overhead")
        options = {"max_epochs": 5, "accumulate_grad_batches": accumulate_grad_batches}
        fit_module(fitted, [EDRegularizer(0.8)], accelerator=GPU, devices=1, **options)
        return network.state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(train(True), train(False), atol=1e-4, rtol=0)

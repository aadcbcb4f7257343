"""The cases that both torchrun nodes of test_distributed.py run, in one launch because startup is slow."""

import json
import os
import traceback
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.profiler import profile

import nflkit
from nflkit import EDMonitor, EDRegularizer, InputError, SubspaceCompression
from nflkit.utils.logging import configure_logging
from tests.helpers import create_quiet_trainer
from tests.helpers.hypercube_task import (
    HypercubeModule,
    certify_module,
    count_reference_errors,
    sample_dataset,
)
from tests.helpers.mlp_modules import MLPModule, create_mlp_loader, fit_module, train_penalty_variants
from tests.helpers.module_styles import Checkpointed, Reentrant
from tests.helpers.reference_penalty import REGULARIZER_OPTIONS, assert_matches_reference
from tests.helpers.reference_subspace import assert_coordinates_match_reference

TWO_NODE_OPTIONS = {"devices": 1, "num_nodes": 2}
UNEVEN_SHARD_OVERRIDES = {"data.train_size": 203, "data.batch_size": 16, "trainer.max_epochs": 1}
SHORT_RUN_OVERRIDES = {
    "data.batch_size": 4,
    "data.train_size": 41,
    "trainer.max_epochs": 1,
    "trainer.limit_test_batches": 1,
}
SMALL_MONITOR_OVERRIDES = {"callbacks.monitor.num_paths": 4}
ROLLOUT_OVERRIDES = {
    "data.num_envs": 2,
    "data.rollout_steps": 16,
    "data.batch_size": 16,
    "data.test_episodes": 3,
}
RECIPE_OVERRIDES = {
    "googlenet_vit": SHORT_RUN_OVERRIDES,
    "googlenet_swin": SHORT_RUN_OVERRIDES | {"stages.googlenet": None, "stages.mix": None},
    "ed_vit": UNEVEN_SHARD_OVERRIDES | SMALL_MONITOR_OVERRIDES,
    "sample_size": SHORT_RUN_OVERRIDES | {"trainer.max_steps": 2},
    "certify_images": {"data.train_size": 40, "callbacks.compression.rounds": 1},
    "certify_table": {"callbacks.compression.rounds": 2},
    "paper/certify_mlp": {"trainer.max_epochs": 2, "data.batch_size": 50},
    "grokking": {"data.prime": 7, "trainer.max_epochs": 2},
    "select": UNEVEN_SHARD_OVERRIDES | {"sweep.model.network_args.depth": [0], "trainer.devices": 1},
    "ed_vs_gap": UNEVEN_SHARD_OVERRIDES | SMALL_MONITOR_OVERRIDES | {"sweep": None},
    "ppo_cartpole": ROLLOUT_OVERRIDES | {"data.env": "Pendulum-v1", "trainer.max_epochs": 3},
}
DISTRIBUTED_CASES = {}


def register_case(function):
    DISTRIBUTED_CASES[function.__name__] = function
    return function


@register_case
def check_penalty_matches_reference_under_ddp():
    def train(module, callbacks):
        fit_module(
            module, callbacks, batches=create_mlp_loader(37), accumulate_grad_batches=2, **TWO_NODE_OPTIONS
        )

    assert_matches_reference(*train_penalty_variants(train))


@register_case
def check_ranks_share_adaptive_weight():
    torch.manual_seed(0)
    examples = torch.utils.data.TensorDataset(torch.randn(64, 1, 8, 8), torch.randint(3, (64,)))
    module = nflkit.Classifier("mlp", 3, (1, 8, 8))
    trainer = create_quiet_trainer(max_epochs=10, callbacks=[EDRegularizer()], **TWO_NODE_OPTIONS)
    trainer.fit(module, torch.utils.data.DataLoader(examples, 16))
    first_weight, second_weight = trainer.strategy.all_gather(trainer.callback_metrics["penalty/ed_weight"])
    assert first_weight == second_weight > 0


class ShardedMLPModule(MLPModule):
    def configure_model(self):
        for submodule in (self.net[0], self.net[4], self.net):
            fully_shard(submodule, mesh=self.device_mesh["data_parallel"])

    def state_dict(self):
        return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in super().state_dict().items()}


@register_case
def check_penalty_matches_reference_under_fully_shard():
    def train(module, callbacks):
        fit_module(module, callbacks, strategy=ModelParallelStrategy(2, 1), **TWO_NODE_OPTIONS)

    assert_matches_reference(*train_penalty_variants(train, ShardedMLPModule))


class FSDPOnCPU(FSDPStrategy):
    """`FSDPStrategy` without the requirement that the root device is a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


@register_case
def check_penalty_matches_reference_under_fsdp():
    def train(module, callbacks):
        trainer = fit_module(
            module, callbacks, strategy=FSDPOnCPU(auto_wrap_policy={torch.nn.Linear}), **TWO_NODE_OPTIONS
        )
        with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
            full_state = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
        module.state_dict = lambda: full_state

    assert_matches_reference(*train_penalty_variants(train))


@register_case
def check_fsdp_rejects_callbacks_that_need_full_weights():
    for callback in (EDMonitor(), nflkit.SAM(), nflkit.JacobianRegularizer(), SubspaceCompression(5)):
        with pytest.raises(InputError, match="needs whole weights"):
            fit_module(MLPModule(), [callback], strategy=FSDPOnCPU(), **TWO_NODE_OPTIONS)


@register_case
def check_ddp_rejects_reentrant_checkpointing():
    with pytest.raises(InputError, match="use_reentrant=False"):
        fit_module(
            Reentrant(),
            [EDRegularizer(**REGULARIZER_OPTIONS)],
            batches=create_six_feature_loader(),
            **TWO_NODE_OPTIONS,
        )


def create_six_feature_loader():
    return torch.utils.data.DataLoader([(torch.randn(6), label % 3) for label in range(32)], 8)


@register_case
def check_penalty_matches_reference_with_activation_checkpointing():
    def train(module, callbacks):
        fit_module(module, callbacks, batches=create_six_feature_loader(), **TWO_NODE_OPTIONS)

    assert_matches_reference(*train_penalty_variants(train, Checkpointed))


@register_case
def check_subspace_coordinates_match_reference():
    assert_coordinates_match_reference(options=lambda: TWO_NODE_OPTIONS | {"accumulate_grad_batches": 2})


@register_case
def check_subspace_training_reduces_only_coordinate_gradient():
    def get_all_reduce_sizes(callbacks):
        with profile(record_shapes=True) as profiler:
            fit_module(MLPModule(), callbacks, **TWO_NODE_OPTIONS)
        return {
            event.input_shapes[0][0]
            for event in profiler.events()
            if event.name == "gloo:all_reduce" and event.input_shapes[0]
        }

    assert get_all_reduce_sizes([SubspaceCompression(5)]) == {5}
    assert max(get_all_reduce_sizes([])) == sum(parameter.numel() for parameter in MLPModule().parameters())


@register_case
def check_certificate_counts_each_example_once():
    torch.manual_seed(0)
    examples = sample_dataset(301)
    module = HypercubeModule()
    certificate = certify_module(
        module, examples, trainer=TWO_NODE_OPTIONS, bound_options={"dirpath": "certified"}
    )
    torch.distributed.barrier()
    assert (certificate.n, certificate.errors) == (301, count_reference_errors(module, examples))
    assert nflkit.verify("certified", examples, HypercubeModule()) == certificate


@register_case
def check_ppo_ranks_share_policy_but_not_episodes():
    def gather_objects(value):
        torch.distributed.all_gather_object(values := [None, None], value)
        return values

    torch.manual_seed(0)
    environments = nflkit.EnvironmentData("Pendulum-v1", num_envs=2, rollout_steps=16, batch_size=16)
    trainer = create_quiet_trainer(max_epochs=2, limit_val_batches=0, **TWO_NODE_OPTIONS)
    trainer.fit(agent := nflkit.PPO(environments.spaces), environments)
    assert not torch.isin(*gather_objects(trainer.train_dataloader._latest[1].observations)).any()
    torch.testing.assert_close(*gather_objects(agent.state_dict()), atol=0, rtol=0)
    assert agent.environment_steps == 2 * 2 * 32


def run_recipe(name):
    options = TWO_NODE_OPTIONS | {"accelerator": "cpu", "enable_progress_bar": False}
    trainer_overrides = {f"trainer.{key}": value for key, value in options.items()}
    nflkit.fit(name, name, RECIPE_OVERRIDES[name] | trainer_overrides)


DISTRIBUTED_CASES |= {name: lambda name=name: run_recipe(name) for name in RECIPE_OVERRIDES}


def main():
    configure_logging(progress=False)
    outcomes = {}
    rank = os.environ["RANK"]
    for name, check in DISTRIBUTED_CASES.items():
        try:
            check()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
    torch.distributed.barrier()


if __name__ == "__main__":
    main()

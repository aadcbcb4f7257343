"""Training runs that the CPU and GPU tests of `StepCompiler` compare with their traced, eager reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gymnasium
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, TensorDataset

from nflkit import PPO, Classifier, EDRegularizer, EnvironmentData, SubspaceCompression
from tests.helpers import create_quiet_trainer
from tests.helpers.environments import RandomEnv

IMAGE_SHAPE = (3, 16, 16)
TINY_VIT = {"patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}


def create_classifier(network, **options):
    if network == "vit":
        arguments = TINY_VIT | options.pop("network_args", {})
        options |= {"network_args": arguments, "image_size": 16}
        network = "vit_tiny_patch16_224"
    generator = torch.Generator().manual_seed(1)
    images = torch.rand(100, *IMAGE_SHAPE, generator=generator)  # the last batch has 4 of 16 rows
    loader = DataLoader(TensorDataset(images, images.mean((2, 3)).argmax(1)), 16, pin_memory=False)
    return Classifier(network, 3, IMAGE_SHAPE, **{"optimizer": "sgd", "lr": 0.01} | options), loader


def create_ppo(create_environment):
    data = EnvironmentData(
        lambda count: SyncVectorEnv([create_environment] * count, autoreset_mode="SameStep"),
        num_envs=2,
        rollout_steps=16,
        batch_size=16,
        passes=4,
        val_episodes=0,
    )
    return PPO(data.spaces, anneal=True), data


def create_penalty(**options):
    return [EDRegularizer(**{"weight": 0.8, "start": 0.3, "ramp": 0.3} | options)]


def create_subspace(**options):
    return [SubspaceCompression(50, gain=0.1, **options)]


@dataclass(frozen=True)
class Case:
    create_task: Callable
    create_callbacks: Callable = list
    trainer_options: dict = field(default_factory=dict)
    tolerance: float = 2e-5


create_mlp = partial(create_classifier, "mlp")
create_convnet = partial(create_classifier, "convnet", lr=1e-3)
create_vit = partial(create_classifier, "vit")
create_image_environment = partial(RandomEnv, Box(0, 255, (8, 8, 3), "uint8"), Discrete(3))

CASES = {
    "plain": Case(create_mlp),
    "adamw": Case(partial(create_mlp, optimizer="adamw", lr=1e-3), tolerance=2e-4),
    "batchnorm": Case(create_convnet, tolerance=2e-4),
    "penalty": Case(create_vit, create_penalty),
    "penalty-box": Case(create_vit, partial(create_penalty, path="box")),
    "penalty-adaptive": Case(
        create_mlp, partial(create_penalty, weight="auto"), {"max_epochs": 12}, tolerance=1e-4
    ),
    "penalty-batchnorm": Case(create_convnet, create_penalty, tolerance=5e-4),
    "penalty-dropout": Case(partial(create_vit, network_args={"drop_rate": 0.2}), create_penalty),
    "penalty-unanchored": Case(create_mlp, partial(create_penalty, anchor=False, random_nodes=False)),
    "penalty-bfloat16": Case(create_vit, create_penalty, {"precision": "bf16-mixed"}, 3e-3),
    "accumulation": Case(create_mlp, create_penalty, {"accumulate_grad_batches": 3}),
    "clipping": Case(create_mlp, list, {"gradient_clip_val": 0.05, "precision": "bf16-mixed"}, 1e-4),
    "subspace": Case(create_mlp, partial(create_subspace, quantized_share=0.5, rate=0.1), tolerance=1e-4),
    "subspace-accumulation": Case(
        create_convnet,
        partial(create_subspace, projector="kronecker_film", grid="uniform"),
        {"accumulate_grad_batches": 2},
        2e-4,
    ),
    "subspace-penalty": Case(create_mlp, lambda: create_subspace() + create_penalty(), tolerance=1e-4),
    "ppo-discrete": Case(partial(create_ppo, partial(gymnasium.make, "CartPole-v1")), create_penalty),
    "ppo-continuous": Case(
        partial(create_ppo, partial(gymnasium.make, "Pendulum-v1")), create_penalty, tolerance=1e-4
    ),
    "ppo-images": Case(partial(create_ppo, create_image_environment), create_penalty, tolerance=5e-4),
}


def train_case(case, compiler=None, extra_callbacks=(), traced=False, ckpt_path=None, **trainer_options):
    """Return the trained module. With `traced`, an instance `training_step` forces tracing of every step."""
    seed_everything(0, verbose=False)
    module, data = case.create_task()
    if traced:
        module.training_step = module.training_step
    callbacks = [*case.create_callbacks(), *extra_callbacks, *([compiler] if compiler else [])]
    options = {"max_epochs": 4, "devices": 1} | case.trainer_options | trainer_options
    create_quiet_trainer(callbacks=callbacks, **options).fit(module, data, ckpt_path=ckpt_path)
    return module


def get_weights(module):
    return torch.cat([tensor.detach().cpu().flatten().double() for tensor in module.state_dict().values()])


def assert_same_training(case, actual, expected):
    """The two modules agree, within a small fraction of the distance that training moved the parameters."""
    seed_everything(0, verbose=False)
    initial = case.create_task()[0]
    pairs = zip(initial.parameters(), expected.parameters(), strict=True)
    distance = max((before - after.cpu()).abs().max().item() for before, after in pairs)
    difference = (get_weights(actual) - get_weights(expected)).abs().max().item()
    assert difference <= case.tolerance < distance / 5, (difference, case.tolerance, distance)

"""The training loops that `benchmarks.gpu` compares. Each runs on random data until its clock stops it."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch import Callback, seed_everything
from stable_baselines3.common.logger import Logger
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.common import create_quiet_trainer
from benchmarks.ppo import create_baseline_ppo
from benchmarks.training import PlainClassifier, PlainImages
from benchmarks.turns import LoopStopped, TurnClock
from nflkit import PPO, Classifier, EDRegularizer, ImageData, ProcgenData, StepCompiler, SubspaceCompression
from nflkit.data.image.datasets import ImageSet, LabeledImages
from nflkit.rl import procgen
from nflkit.rl.vector_env import BatchedEnvironments, GymnasiumEnvironments

WARMUP_STEP_COUNT = 12
STEP_LIMIT = 10**6
CLASS_COUNT = 10
PPO_PASS_COUNT = 2000  # so that no second rollout is played


@dataclass(frozen=True)
class Workload:
    network: str
    image_size: int
    network_args: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 128
    epoch_batch_count: int = 390


class RandomImages(ImageData):
    def __init__(self, workload: Workload) -> None:
        super().__init__(
            batch_size=workload.batch_size, augment=["crop", "flip"], val_fraction=0, test_fraction=0
        )
        self.workload = workload

    @cached_property
    def _image_set(self) -> ImageSet:
        count = self.workload.batch_size * self.workload.epoch_batch_count
        side = self.workload.image_size
        images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
        examples = LabeledImages(images, torch.randint(CLASS_COUNT, (count,)))
        return ImageSet(list(map(str, range(CLASS_COUNT))), {"train": examples})


def create_compiler(compiled: bool) -> StepCompiler:
    """Without `compiled`, the step is replayed as CUDA graphs of the eager kernels."""
    if not compiled:
        torch.compiler.set_stance("force_eager")
    return StepCompiler(True)


def fit_until_stopped(
    connection: Connection,
    model: Any,
    data: Any,
    callbacks: Sequence[Callback] = (),
    precision: str = "bf16-mixed",
) -> None:
    warnings.simplefilter("ignore")
    clock = TurnClock(connection, WARMUP_STEP_COUNT)
    trainer = create_quiet_trainer(
        max_steps=STEP_LIMIT, limit_val_batches=0, precision=precision, callbacks=[*callbacks, clock]
    )
    logging.getLogger("lightning.pytorch.nflkit").setLevel(logging.WARNING)
    with suppress(LoopStopped):
        trainer.fit(model, data)


def train_plain_classifier(
    workload: Workload, worker_count: int, compile_mode: str | None, connection: Connection
) -> None:
    """A Lightning script with torchvision's transforms. With a `compile_mode`, a tuned version of it."""
    seed_everything(0, verbose=False)
    images = PlainImages(RandomImages(workload), "train", None)
    loader = DataLoader(
        images,
        workload.batch_size,
        sampler=RandomSampler(images, replacement=True, num_samples=STEP_LIMIT),
        num_workers=worker_count,
        pin_memory=torch.cuda.is_available(),
        multiprocessing_context="fork" if worker_count else None,
    )
    model = PlainClassifier(vars(workload) | {"lr": 1e-4}, CLASS_COUNT, fused=compile_mode is not None)
    if compile_mode is not None:
        model.network = torch.compile(model.network.to(memory_format=torch.channels_last), mode=compile_mode)
    fit_until_stopped(connection, model, loader)


def train_classifier(workload: Workload, compiled: bool, method: str | None, connection: Connection) -> None:
    """`method` is None, "ed" for the default penalty at its full cost, or "subspace" while it rounds."""
    seed_everything(0, verbose=False)
    data = RandomImages(workload)
    model = Classifier(
        workload.network, CLASS_COUNT, data.input_shape, network_args=workload.network_args, lr=1e-4
    )
    callbacks: list[Callback] = [create_compiler(compiled)]
    if method == "ed":
        callbacks.append(EDRegularizer(0.8, path="box", start=0, ramp=0))
    elif method == "subspace":
        callbacks.append(SubspaceCompression(2000, quantized_share=1))
    fit_until_stopped(connection, model, data, callbacks)


class RandomFrames(gymnasium.Env):
    """Procgen's spaces, with random frames and rewards. The cost of an update depends on the shapes alone."""

    observation_space = procgen.OBSERVATION_SPACE
    action_space = procgen.ACTION_SPACE

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.integers(256, size=procgen.OBSERVATION_SPACE.shape, dtype=np.uint8), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.reset()[0], self.np_random.random(), False, False, {}


class RandomGame(ProcgenData):
    """Two minibatches to a rollout."""

    def __init__(self, batch_size: int, passes: int) -> None:
        super().__init__(
            "starpilot", num_envs=8, rollout_steps=batch_size // 4, batch_size=batch_size, passes=passes
        )

    def open_environments(
        self, split: str, count: int, seed: int, render: bool = False
    ) -> BatchedEnvironments:
        return GymnasiumEnvironments(SyncVectorEnv([RandomFrames] * count, autoreset_mode="SameStep"), seed)


create_ppo = partial(PPO, ProcgenData.spaces, lr=1e-5, value_clip=0.2, entropy_weight=0.01)


def update_ppo(batch_size: int, compiled: bool, precision: str, connection: Connection) -> None:
    seed_everything(0, verbose=False)
    data = RandomGame(batch_size, PPO_PASS_COUNT)
    fit_until_stopped(connection, create_ppo(), data, [create_compiler(compiled)], precision)


def update_stable_baselines(batch_size: int, compiled: bool, connection: Connection) -> None:
    seed_everything(0, verbose=False)
    algorithm = create_baseline_ppo(create_ppo(), RandomGame(batch_size, passes=3), seed=0)
    algorithm.set_logger(Logger(None, []))
    algorithm.learn(1)
    if compiled:
        algorithm.policy.to(memory_format=torch.channels_last).features_extractor.compile()
    clock = TurnClock(connection, WARMUP_STEP_COUNT)
    algorithm.train()
    while clock.record_steps(2 * algorithm.n_epochs):
        algorithm.train()

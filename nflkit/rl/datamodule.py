"""DataModules for `PPO`. A training epoch is one rollout; validation and testing run full episodes.

A rollout is `rollout_steps` steps in each of `num_envs` environments under the current policy. It is
optimized for several passes, in minibatches. On a CPU, a minibatch of images is split into microbatches whose
gradients are accumulated, which gives the same update with better cache use.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Protocol, get_args, runtime_checkable

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import VectorEnv
from lightning.pytorch import LightningDataModule
from stable_baselines3.common.preprocessing import is_image_space
from torch.utils.data import DataLoader

from nflkit.exceptions import SettingError
from nflkit.rl import procgen
from nflkit.rl.rollouts import Experience, RolloutLoader
from nflkit.rl.spaces import Spaces, build_space, describe_spaces
from nflkit.rl.vector_env import BatchedEnvironments, GymnasiumEnvironments
from nflkit.utils.validation import get_first_line, require, require_choice

SPLITS = ("train", "val", "test")
CPU_MICROBATCH_SIZE = 32  # microbatch size whose activations fit in the CPU cache
HELD_OUT_LEVELS = {"val": range(1_000_000_000, 1_500_000_000), "test": range(1_500_000_000, 2_000_000_000)}
SEED_HEADROOM_BITS = 2  # Procgen adds an offset to a seed, and the sum must fit in int32


@runtime_checkable
class RolloutPolicy(Protocol):
    """A model that `RolloutData` can collect rollouts with, such as `PPO`.

    Attributes:
        environment_steps: Number of environment steps collected so far, over all processes.
    """

    environment_steps: int

    def create_collector(
        self, environments: BatchedEnvironments, step_count: int, seed: int
    ) -> Callable[[], Experience]:
        """Return a function that collects the next `step_count` steps from each of `environments`."""


class RolloutData(LightningDataModule):
    """Base class for rollout data. Subclasses define `spaces` and `open_environments`.

    The arguments are documented in `EnvironmentData`.

    Lightning calls `setup`, which selects the microbatch count, then `train_dataloader`, which opens the
    training environments, and finally `teardown`, which undoes both.

    Attributes:
        spaces: JSON descriptions of the "observations" and "actions" spaces.
        has_unseen_levels: Whether validation and testing use other levels than training.
        episodes: Number of evaluation episodes, for "val" and "test".
    """

    spaces: Spaces
    has_unseen_levels = False

    def __init__(
        self,
        *,
        num_envs: int,
        rollout_steps: int,
        batch_size: int,
        passes: int,
        val_episodes: int,
        test_episodes: int,
    ) -> None:
        super().__init__()
        for name, value, minimum in [
            ("num_envs", num_envs, 1),
            ("rollout_steps", rollout_steps, 2),
            ("batch_size", batch_size, 8),
            ("passes", passes, 1),
            ("val_episodes", val_episodes, 0),
            ("test_episodes", test_episodes, 0),
        ]:
            require(value >= minimum, name, f"must be at least {minimum}, got {value}.")
        rollout_size = num_envs * rollout_steps
        require(
            rollout_size % batch_size == 0,
            "batch_size",
            f"must divide num_envs * rollout_steps = {rollout_size:,}, got {batch_size}.",
        )
        self.num_envs = num_envs
        self.rollout_steps = rollout_steps
        self.batch_size = batch_size
        self.passes = passes
        self.episodes = {"val": val_episodes, "test": test_episodes}
        self._exit_stack = ExitStack()
        self._microbatch_count = 1

    def open_environments(
        self, split: str, count: int, seed: int, render: bool = False
    ) -> BatchedEnvironments:
        """Create a batch of environments, which the caller must close.

        Args:
            split: "train", "val" or "test".
            count: Number of environments.
            seed: Random seed of the first reset.
            render: Whether to enable rendering if the observations are not images.
        """
        raise NotImplementedError

    def derive_seed(self, split: str, environment_steps: int = 0) -> int:
        """Derive a seed from the run's seed, `split`, the process rank and `environment_steps`."""
        rank = self.trainer.global_rank if self.trainer else 0
        entropy = [torch.initial_seed(), SPLITS.index(split), rank, environment_steps]
        [uint32_seed] = np.random.SeedSequence(entropy).generate_state(1)
        return int(uint32_seed) >> SEED_HEADROOM_BITS

    @property
    def has_image_observations(self) -> bool:
        return is_image_space(build_space(self.spaces["observations"]), check_channels=True)

    @property
    def summary(self) -> str:
        observation_space = build_space(self.spaces["observations"])
        action_space = build_space(self.spaces["actions"])
        return (
            f"Each epoch plays {self.num_envs * self.rollout_steps:,} steps in each process; "
            f"observations {observation_space.shape or observation_space}, actions {action_space}"
        )

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if stage != "fit" or trainer is None:
            return
        require(
            trainer.accumulate_grad_batches == 1,
            "trainer.accumulate_grad_batches",
            f"must be 1 with rollouts, got {trainer.accumulate_grad_batches}. Increase data.batch_size.",
        )
        if self.has_image_observations and trainer.strategy.root_device.type == "cpu":
            self._microbatch_count = self.batch_size // _choose_microbatch_size(self.batch_size)
            trainer.accumulate_grad_batches = self._microbatch_count

    def teardown(self, stage: str) -> None:
        self._exit_stack.close()
        if self.trainer is not None and self._microbatch_count > 1:
            self._microbatch_count = 1
            self.trainer.accumulate_grad_batches = 1

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> RolloutLoader:
        trainer: Any = self.trainer
        policy = trainer.lightning_module
        if not isinstance(policy, RolloutPolicy):
            raise SettingError(
                "model", f"must be a PPO to train on {type(self).__name__}, got {type(policy).__name__}."
            )
        self._exit_stack.close()
        # The seed depends on the step count, so a resumed run does not repeat its first episodes.
        seed = self.derive_seed("train", policy.environment_steps)
        environments = self.open_environments("train", self.num_envs, seed)
        self._exit_stack.callback(environments.close)
        return RolloutLoader(
            collect_rollout=policy.create_collector(environments, self.rollout_steps, seed),
            get_update_count=lambda: trainer.global_step,
            pass_count=self.passes,
            minibatch_count=self.num_envs * self.rollout_steps // self.batch_size,
            microbatch_count=self._microbatch_count,
            batch_size=self.batch_size // self._microbatch_count,
            seed=seed,
        )

    def val_dataloader(self) -> DataLoader | list:
        return self._create_episode_count_loader("val")

    def test_dataloader(self) -> DataLoader | list:
        return self._create_episode_count_loader("test")

    def _create_episode_count_loader(self, split: str) -> DataLoader | list:
        """Return a loader whose only batch is the episode count, or an empty list if that is 0."""
        episode_count = self.episodes[split]
        if episode_count == 0:
            return []
        return DataLoader([episode_count])  # type: ignore[arg-type]


def _choose_microbatch_size(batch_size: int) -> int:
    """Return the smallest divisor of `batch_size` that is at least `CPU_MICROBATCH_SIZE`, or `batch_size`."""
    for size in range(CPU_MICROBATCH_SIZE, batch_size):
        if batch_size % size == 0:
            return size
    return batch_size


class EnvironmentData(RolloutData):
    """Collects experience from a gymnasium environment.

    Args:
        env: Registered environment ID, or a function that takes a number of environments and returns a new
            vector environment of that size.
        env_args: Keyword arguments for `gymnasium.make_vec`. Valid only if `env` is an ID.
        num_envs: Number of parallel environments in each process, at least 1.
        rollout_steps: Number of steps in each environment per rollout, at least 2.
        batch_size: Number of steps in a minibatch, at least 8. It must divide `num_envs * rollout_steps`.
        passes: Number of optimization passes over each rollout, at least 1.
        val_episodes: Number of episodes in each validation run, at least 0.
        test_episodes: Number of episodes in the test run, at least 0.

    Raises:
        SettingError: If `env` is neither an ID nor a function of the environment count, or an argument is
            out of range. An unknown ID is reported when the environment is first created.

    Examples:
        >>> from nflkit import EnvironmentData
        >>> data = EnvironmentData("CartPole-v1", num_envs=4, rollout_steps=64)
        >>> data.spaces["actions"]
        {'n': 2, 'start': 0}
    """

    def __init__(
        self,
        env: str | Callable[[int], VectorEnv],
        env_args: dict[str, Any] | None = None,
        *,
        num_envs: int = 8,
        rollout_steps: int = 256,
        batch_size: int = 256,
        passes: int = 10,
        val_episodes: int = 16,
        test_episodes: int = 100,
    ) -> None:
        super().__init__(
            num_envs=num_envs,
            rollout_steps=rollout_steps,
            batch_size=batch_size,
            passes=passes,
            val_episodes=val_episodes,
            test_episodes=test_episodes,
        )
        is_factory = callable(env) and bool(inspect.signature(env).parameters)
        require(
            isinstance(env, str) or is_factory,
            "env",
            "must be an environment ID or a function such as `lambda n: gymnasium.make_vec(env_id, n)`, "
            f"got {env!r}. Evaluation and each process create separate environments.",
        )
        require(
            isinstance(env, str) or not env_args,
            "env_args",
            f"must be empty unless env is an environment ID, got {env_args}.",
        )
        self.env = env
        self.env_args = env_args or {}

    @cached_property
    def spaces(self) -> Spaces:  # type: ignore[override]
        with closing(self.open_environments("train", count=1, seed=0)) as environments:
            return describe_spaces(environments.observation_space, environments.action_space)

    def prepare_data(self) -> None:
        _ = self.spaces  # creating one environment reports an unknown ID before training

    def open_environments(
        self, split: str, count: int, seed: int, render: bool = False
    ) -> BatchedEnvironments:
        if isinstance(self.env, str):
            vector_env = self._make_vector_env(self.env, count, render)
        else:
            vector_env = self.env(count)
        require(
            isinstance(vector_env, VectorEnv) and vector_env.num_envs == count,
            "env",
            f"must return a gymnasium VectorEnv with num_envs={count}, got {vector_env}.",
        )
        return GymnasiumEnvironments(vector_env, seed)

    def _make_vector_env(self, env_id: str, env_count: int, render: bool) -> VectorEnv:
        """Call `gymnasium.make_vec`, and flatten observations whose space is neither Box nor Discrete."""
        options: dict[str, Any] = dict(self.env_args)
        if render and not self.has_image_observations:
            options["render_mode"] = "rgb_array"
        try:
            vector_env = gymnasium.make_vec(env_id, env_count, **options)
        except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
            raise SettingError("data.init_args.env", get_first_line(error)) from error
        if isinstance(vector_env.single_observation_space, Box | Discrete):
            return vector_env
        vector_env.close()
        options.setdefault("wrappers", [gymnasium.wrappers.FlattenObservation])
        return gymnasium.make_vec(env_id, env_count, **options)


class ProcgenData(RolloutData):
    """Collects experience from a Procgen game, with disjoint training, validation and test levels.

    Args:
        game: Name of one of the 16 games, such as "starpilot". Case is ignored.
        num_levels: Number of training levels, from 1 to 10⁹.
        difficulty: Procgen's distribution mode, "easy" or "hard".
        num_envs: Number of parallel environments in each process, at least 1.
        rollout_steps: Number of steps in each environment per rollout, at least 2.
        batch_size: Number of steps in a minibatch, at least 8. It must divide `num_envs * rollout_steps`.
        passes: Number of optimization passes over each rollout, at least 1.
        val_episodes: Number of episodes in each validation run, at least 0.
        test_episodes: Number of episodes in the test run, at least 0.

    Raises:
        SettingError: If `game` or `difficulty` is unknown, or an argument is out of range.
        DataUnavailableError: When environments are first created, if envpool or Qt 5 is not installed.

    Examples:
        >>> from nflkit import ProcgenData
        >>> data = ProcgenData("starpilot", num_levels=200, num_envs=64, batch_size=2048)
        >>> data.spaces["observations"]["shape"]
        [64, 64, 3]
    """

    spaces = describe_spaces(procgen.OBSERVATION_SPACE, procgen.ACTION_SPACE)
    has_unseen_levels = True

    def __init__(
        self,
        game: str,
        num_levels: int = 200,
        difficulty: procgen.Difficulty = "easy",
        *,
        num_envs: int = 8,
        rollout_steps: int = 256,
        batch_size: int = 256,
        passes: int = 10,
        val_episodes: int = 16,
        test_episodes: int = 100,
    ) -> None:
        super().__init__(
            num_envs=num_envs,
            rollout_steps=rollout_steps,
            batch_size=batch_size,
            passes=passes,
            val_episodes=val_episodes,
            test_episodes=test_episodes,
        )
        require_choice(game.lower(), procgen.GAMES, "game")
        require_choice(difficulty, get_args(procgen.Difficulty), "difficulty")
        max_levels = HELD_OUT_LEVELS["val"].start
        require(
            0 < num_levels <= max_levels,
            "num_levels",
            f"must be from 1 to {max_levels:,}, got {num_levels}. Higher levels are held out for evaluation.",
        )
        self.game = game.lower()
        self.difficulty = difficulty
        self.levels = {"train": range(num_levels)} | HELD_OUT_LEVELS

    def prepare_data(self) -> None:
        self.open_environments("train", count=1, seed=0).close()

    def open_environments(
        self, split: str, count: int, seed: int, render: bool = False
    ) -> BatchedEnvironments:
        return procgen.open_procgen(self.game, self.difficulty, self.levels[split], count, seed)

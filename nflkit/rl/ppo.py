"""Proximal Policy Optimization (Schulman et al. 2017) as a LightningModule.

A rollout is a fixed number of steps in each environment under the current policy. With `r` the ratio of an
action's new probability to that during the rollout, and `A` its advantage, each minibatch minimizes
`-min(r·A, clip(r)·A) + value_weight · (value - return)² - entropy_weight · entropy`.

In each epoch:

1. The data loader collects a rollout with the function from `create_collector`.
2. For each minibatch, the inherited `training_step` calls `prepare_inputs`, `run_network`, `compute_loss` and
   `log_training_metrics`. The first three are functions of tensors, so a CUDA graph can capture them.
3. `on_train_epoch_end` logs the means over the minibatches and the processes.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from nflkit import _compat
from nflkit.capture.task import FunctionalTask
from nflkit.functional.effective_degree import Estimate
from nflkit.rl.agent import Agent, Architecture, RunningStatistics
from nflkit.rl.collector import RolloutCollector
from nflkit.rl.datamodule import RolloutData
from nflkit.rl.episodes import collect_episode_returns, encode_gif, record_frames
from nflkit.rl.rollouts import Experience
from nflkit.rl.spaces import Spaces, build_space
from nflkit.rl.vector_env import BatchedEnvironments
from nflkit.tasks.optimization import create_fused_optimizer
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.plotting import create_image_summary
from nflkit.utils.random import fork_torch_rng
from nflkit.utils.validation import get_first_line, require, require_choice

log = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 0.5
ADAM_EPSILON = 1e-5
RETURN_WINDOW_SIZE = 100
UPDATE_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


class PPO(FunctionalTask, LightningModule):
    """Trains an actor and a critic on `EnvironmentData` or `ProcgenData`. An epoch is one rollout.

    Gradients are clipped to norm 0.5, unless the Trainer sets `gradient_clip_val`.

    Args:
        spaces: The `spaces` attribute of the DataModule. A recipe sets it automatically.
        policy: Architecture, "mlp" or "impala". Defaults to IMPALA for image observations, and otherwise to
            separate actor and critic MLPs with two hidden layers of 64 units.
        lr: Learning rate of Adam, at least 0.
        anneal: Whether to decay `lr` linearly to 0 over training.
        gamma: Discount factor, in [0, 1].
        gae_lambda: Lambda of generalized advantage estimation, in [0, 1].
        clip_range: The surrogate objective clips the probability ratio to `1 ± clip_range`. Greater than 0.
        value_clip: Maximum distance of a value prediction from its rollout value in the value loss, greater
            than 0. None disables value clipping.
        entropy_weight: Coefficient of the entropy bonus, at least 0.
        value_weight: Coefficient of the mean squared error of the values, at least 0.
        normalize_observations: Whether to normalize observations by their running mean and variance. Images
            and discrete observations are never normalized this way.
        normalize_rewards: Whether to divide rewards by the running standard deviation of the discounted
            return.

    Attributes:
        agent: The actor, the critic and the observation statistics.
        return_statistics: Running statistics of the discounted return, or None. Each rollout updates them.
        environment_steps: Steps collected by all processes. Each rollout adds to it, and checkpoints store
            it.

    Raises:
        SettingError: If an argument is out of range, or `policy` does not support the observation space.

    Examples:
        >>> import numpy as np
        >>> from lightning.pytorch import Trainer
        >>> from nflkit import PPO, EnvironmentData
        >>> data = EnvironmentData("CartPole-v1", num_envs=2, rollout_steps=16, batch_size=16, val_episodes=0)
        >>> model = PPO(data.spaces, lr=1e-3)
        >>> trainer = Trainer(
        ...     max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
        ...     enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(model, data)
        >>> model.act(np.zeros((3, 4)), deterministic=True).shape
        (3,)
    """

    def __init__(
        self,
        spaces: Spaces,
        policy: Architecture | None = None,
        lr: float = 3e-4,
        anneal: bool = False,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float = 0.2,
        value_clip: float | None = None,
        entropy_weight: float = 0.0,
        value_weight: float = 0.5,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
    ) -> None:
        super().__init__()
        require(
            isinstance(spaces, dict),
            "spaces",
            f"must be the DataModule's `spaces` dict, as in PPO(data.spaces), got {type(spaces).__name__}.",
        )
        if policy is not None:
            require_choice(policy, get_args(Architecture), "policy")
        for name, value in [("gamma", gamma), ("gae_lambda", gae_lambda)]:
            require(0 <= value <= 1, name, f"must be in the interval [0, 1], got {value}.")
        for name, value in [("lr", lr), ("entropy_weight", entropy_weight), ("value_weight", value_weight)]:
            require(value >= 0, name, f"must be at least 0, got {value}.")
        require(clip_range > 0, "clip_range", f"must be greater than 0, got {clip_range}.")
        require(
            value_clip is None or value_clip > 0,
            "value_clip",
            f"must be greater than 0 or None, got {value_clip}.",
        )
        self.save_hyperparameters(logger=False)
        observation_space = build_space(spaces["observations"])
        action_space = build_space(spaces["actions"])
        self.agent = Agent(observation_space, action_space, policy, normalize_observations)
        self.return_statistics = RunningStatistics(()) if normalize_rewards else None
        self.environment_steps = 0
        self._recent_returns: deque[float] = deque(maxlen=RETURN_WINDOW_SIZE)
        self._update_metrics: list[Tensor] = []
        self._validation_count = 0
        # Measurements of the current epoch, which `on_train_epoch_end` logs.
        self._rollout_size = 0
        self._explained_variance = math.nan
        self._rollout_start_time = 0.0
        self._last_update_time = 0.0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.environment_steps)

    def set_extra_state(self, state: Tensor) -> None:
        self.environment_steps = int(state)

    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        """Return actions in the environment's format for one raw observation or a batch of them."""
        return self.agent.act(np.asarray(observations), deterministic)

    def check_setup(self, data: Any, trainer: Any) -> None:
        """Check that `data` collects rollouts in the spaces that the policy was built for."""
        require(
            isinstance(data, RolloutData),
            "data",
            f"must be an EnvironmentData or a ProcgenData for PPO, got {type(data).__name__}.",
        )
        require(
            data.spaces == self.hparams["spaces"],
            "data",
            f"must have the policy's spaces {self.hparams['spaces']}, got {data.spaces}.",
        )

    def setup(self, stage: str) -> None:
        self.check_setup(self._rollout_data, self.trainer)

    @property
    def _rollout_data(self) -> RolloutData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def create_collector(
        self, environments: BatchedEnvironments, step_count: int, seed: int
    ) -> Callable[[], Experience]:
        """Return a function that collects the next rollout with the policy's weights at call time.

        Args:
            environments: The training environments of this process.
            step_count: Number of steps in each environment per rollout.
            seed: Base seed for sampling actions.
        """
        gamma = self.hparams["gamma"]
        gae_lambda = self.hparams["gae_lambda"]
        collector = RolloutCollector(self.agent, environments, self.return_statistics, gamma, gae_lambda)
        return partial(self._collect_rollout, collector, step_count=step_count, seed=seed)

    def _collect_rollout(self, collector: RolloutCollector, step_count: int, seed: int) -> Experience:
        """Collect one rollout on a separate random stream, and synchronize the statistics of all ranks."""
        self._rollout_start_time = time.perf_counter()
        with (
            fork_torch_rng(seed + self.environment_steps, self.device),
            self.trainer.precision_plugin.forward_context(),
        ):
            experience, episode_returns = collector.collect_rollout(step_count)
        self._broadcast_statistics()
        self._record_rollout(experience, episode_returns)
        return experience

    def _record_rollout(self, experience: Experience, episode_returns: list[float]) -> None:
        """Update the step count and the logged statistics with the rollouts of all processes."""
        local_result = (len(experience.actions), episode_returns)
        self._rollout_size = 0
        for step_count, rank_returns in self._all_gather_list([local_result]):
            self._rollout_size += step_count
            self._recent_returns.extend(rank_returns)
        self.environment_steps += self._rollout_size
        predicted_values = experience.values.cpu().numpy()
        self._explained_variance = explained_variance(predicted_values, experience.returns.cpu().numpy())

    def _all_gather_list(self, items: list) -> list:
        """Return the `items` of all processes, concatenated in rank order."""
        if self.trainer.world_size == 1:
            return items
        gathered: list = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(gathered, items)
        return [item for rank_items in gathered for item in rank_items]

    def _broadcast_statistics(self) -> None:
        """Replace the normalization statistics of every process with those of rank 0."""
        if self.trainer.world_size == 1:
            return
        for statistics in (self.agent.statistics, self.return_statistics):
            if statistics is not None:
                state = self.trainer.strategy.broadcast(statistics.get_extra_state())
                statistics.set_extra_state(state)

    def prepare_inputs(self, batch: Experience) -> Tensor:
        return self.agent.preprocess_observations(batch.observations)

    def run_network(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.agent.run_policy(inputs)

    def compute_loss(self, outputs: Sequence[Tensor], batch: Experience) -> tuple[Tensor, Tensor]:
        """Compute PPO's loss on one minibatch.

        Args:
            outputs: The `(n, actions)` logits or means of the actor, and the `(n,)` values of the critic.
            batch: The `n` environment steps.

        Returns:
            The scalar loss, and the detached values of `UPDATE_METRICS`, of shape `(5,)`.
        """
        hparams = self.hparams
        actor_outputs, values = outputs
        distribution_parameters = self.agent.normalize_outputs(actor_outputs)
        log_ratio = self.agent.compute_log_probs(distribution_parameters, batch.actions) - batch.log_probs
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - hparams["clip_range"], 1 + hparams["clip_range"])
        surrogate = torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages)
        policy_loss = -surrogate.mean()

        value_clip = hparams["value_clip"]
        if value_clip is not None:
            value_change = (values - batch.values).clamp(-value_clip, value_clip)
            values = batch.values + value_change
        value_loss = (values - batch.returns).square().mean()

        entropy = self.agent.compute_entropy(distribution_parameters)
        with torch.no_grad():
            kl = (ratio - 1 - log_ratio).mean()  # a non-negative estimator of KL(old ‖ new)
            clip_fraction = (clipped_ratio != ratio).float().mean()
            metrics = torch.stack([policy_loss, value_loss, entropy, kl, clip_fraction])
        loss = policy_loss + hparams["value_weight"] * value_loss - hparams["entropy_weight"] * entropy
        return loss, metrics

    def log_training_metrics(self, metrics: Tensor, batch: Experience) -> None:
        self._update_metrics.append(metrics)
        if _compat.is_logging_step(self.trainer):
            # Log only `step`, so that the callbacks' metrics use environment steps as their x-axis.
            self._log_against_environment_steps({})

    def on_train_epoch_end(self) -> None:
        if not self._update_metrics:  # a resumed run calls this hook again for its last epoch
            return
        update_means = torch.stack(self._update_metrics).mean(dim=0).tolist()
        local_means = [*update_means, float(self._explained_variance)]
        self._update_metrics.clear()
        global_means = np.mean(self._all_gather_list([local_means]), axis=0)
        metrics = dict(zip([*UPDATE_METRICS, "explained_variance"], global_means, strict=True))
        epoch_seconds = self._last_update_time - self._rollout_start_time
        metrics["steps_per_second"] = self._rollout_size / epoch_seconds
        if self._recent_returns:
            metrics["return"] = np.mean(self._recent_returns)
        self._log_against_environment_steps({f"train/{name}": value for name, value in metrics.items()})

    def on_train_batch_end(self, *args: Any) -> None:
        self._last_update_time = time.perf_counter()

    def _log_against_environment_steps(self, metrics: dict[str, Any]) -> None:
        """Log `metrics` with a `step` entry, which Lightning uses as their x-axis value."""
        for name, value in (metrics | {"step": self.environment_steps}).items():
            show_in_progress_bar = name.endswith("/return")
            self.log(name, float(value), prog_bar=show_in_progress_bar, batch_size=1, **UNSYNCED_LOG_OPTIONS)

    def validation_step(self, episode_count: Tensor) -> None:
        if not self.trainer.sanity_checking:
            self._validation_count += 1
        # Videos are slow to record, so only validation runs 1, 2, 4, 8, ... have one.
        is_power_of_two = self._validation_count.bit_count() == 1
        self._evaluate_policy("val", int(episode_count), record_video=is_power_of_two)

    def test_step(self, episode_count: Tensor) -> None:
        self._evaluate_policy("test", int(episode_count), record_video=True)

    def _evaluate_policy(self, split: str, episode_count: int, record_video: bool) -> None:
        """Log the mean return over `episode_count` episodes of `split`, and optionally a video."""
        returns = self._estimate_return(split, episode_count)
        metrics = {"return": returns.mean, "environment_steps": self.environment_steps}
        if episode_count > 1:
            metrics["return_standard_error"] = returns.standard_error
        if self._rollout_data.has_unseen_levels:  # `train/return` is unsuitable: it averages earlier policies
            metrics["training_levels_return"] = self._estimate_return("train", episode_count).mean
            metrics["gap"] = metrics["training_levels_return"] - returns.mean
        self._log_against_environment_steps({f"{split}/{name}": value for name, value in metrics.items()})
        if record_video and self.trainer.is_global_zero:
            self._log_video(split, self._rollout_data.derive_seed(split))

    def _estimate_return(self, split: str, episode_count: int) -> Estimate:
        """Estimate the mean return with sampled actions, as in training.

        Every evaluation of a split in one run starts from the same seeds.
        """
        data = self._rollout_data
        local_episodes = range(self.global_rank, episode_count, self.trainer.world_size)
        local_returns = []
        if local_episodes:
            seed = data.derive_seed(split)
            env_count = min(len(local_episodes), data.num_envs)
            with (
                fork_torch_rng(seed, self.device),
                closing(data.open_environments(split, env_count, seed)) as environments,
            ):
                local_returns = collect_episode_returns(self.act, environments, len(local_episodes))
        returns = torch.tensor(self._all_gather_list(local_returns))
        return Estimate.from_samples(returns)

    def _log_video(self, split: str, seed: int) -> None:
        """Record the policy in one environment of `split`, and write the GIF to each TensorBoard logger."""
        tensorboard_loggers = [logger for logger in self.loggers if isinstance(logger, TensorBoardLogger)]
        if not tensorboard_loggers:
            return
        try:
            with (
                fork_torch_rng(seed, self.device),
                closing(self._rollout_data.open_environments(split, 1, seed, render=True)) as environments,
            ):
                frames = record_frames(self.act, environments)
        except Exception as error:  # a missing display or renderer must not abort the run
            log.warning("No video was recorded: %s", get_first_line(error))
            return
        if not frames:
            return
        summary = create_image_summary(f"{split}/clip", encode_gif(frames))
        for logger in tensorboard_loggers:
            _compat.get_file_writer(logger.experiment).add_summary(summary, self.environment_steps)

    def configure_optimizers(self) -> Any:
        optimizer = create_fused_optimizer(
            self.trainer,
            torch.optim.Adam,
            self.parameters(),
            clips_gradients=True,
            lr=self.hparams["lr"],
            eps=ADAM_EPSILON,
        )
        if not self.hparams["anneal"]:
            return optimizer
        total_steps = self.trainer.estimated_stepping_batches
        require(
            0 <= total_steps < math.inf,
            "anneal",
            f"requires a finite number of training steps, got {total_steps}. "
            "Set the Trainer's max_epochs or max_steps.",
        )
        # Checkpoints do not store the lambda, so an extended run anneals over its new length.
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(0, 1 - step / max(1, total_steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        clip_value = MAX_GRADIENT_NORM if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, clip_value, gradient_clip_algorithm)

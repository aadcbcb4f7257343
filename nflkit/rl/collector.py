"""Rollout collection and advantage estimation.

A rollout is a fixed number of steps in each environment. Its advantages are generalized advantage estimates
(Schulman et al. 2016), `A_t = Σ_k (γλ)^k · δ_{t+k}` with `δ_t = r_t + γ·V(s_{t+1}) - V(s_t)`, which
stable-baselines3's `RolloutBuffer` computes.
"""

import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from nflkit.rl.agent import NORMALIZATION_EPSILON, OBSERVATION_CLIP, Agent, RunningStatistics
from nflkit.rl.rollouts import Experience
from nflkit.rl.vector_env import BatchedEnvironments


class RolloutCollector:
    """Collects rollouts with `agent`. Episodes continue from one rollout to the next.

    Args:
        agent: The policy. Its observation statistics are updated during collection.
        environments: The environments to step.
        return_statistics: Running statistics by which rewards are normalized, or None for raw rewards.
        gamma: Discount factor, in [0, 1].
        gae_lambda: Lambda of generalized advantage estimation, in [0, 1].

    Attributes:
        has_reset_steps: Whether the step after an episode's end only resets. Such steps are dropped.
        _observations: The last observations, from which the next `collect_rollout` continues.
        _dones: Whether each environment's episode ended in the last step. `collect_rollout` updates it.
    """

    def __init__(
        self,
        agent: Agent,
        environments: BatchedEnvironments,
        return_statistics: RunningStatistics | None,
        gamma: float,
        gae_lambda: float,
    ) -> None:
        self.agent = agent
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.has_reset_steps = environments.has_reset_steps
        self.environments = VecNormalize(
            VecMonitor(environments),
            norm_obs=agent.statistics is not None,
            norm_reward=return_statistics is not None,
            clip_obs=OBSERVATION_CLIP,
            gamma=gamma,
            epsilon=NORMALIZATION_EPSILON,
        )
        if agent.statistics is not None:
            self.environments.obs_rms = agent.statistics.running  # type: ignore[assignment]
        if return_statistics is not None:
            self.environments.ret_rms = return_statistics.running
        self._observations: np.ndarray | None = None
        self._dones = np.zeros(environments.num_envs, bool)

    @torch.no_grad()
    def collect_rollout(self, step_count: int) -> tuple[Experience, list[float]]:
        """Take `step_count` steps in each environment.

        Returns:
            The experience, with up to `step_count * num_envs` rows on the agent's device, and the raw
            returns of the episodes that finished.
        """
        agent = self.agent
        environments = self.environments
        observations = np.asarray(environments.reset() if self._observations is None else self._observations)
        buffer = self._create_advantage_buffer(step_count)
        inputs = agent.convert_to_tensor(observations)
        all_inputs = inputs.new_empty(step_count, *inputs.shape)  # (steps, environments, ...)
        policy_results = []
        episode_returns: list[float] = []
        for step in range(step_count):
            all_inputs[step] = inputs
            outputs, values = agent.evaluate_observations(inputs)
            actions = agent.sample_actions(outputs)
            policy_results.append((outputs, actions, values))
            next_observations, rewards, dones, infos = environments.step(agent.convert_actions(actions))
            episode_returns += [float(info["episode"]["r"]) for info in infos if "episode" in info]
            self._bootstrap_truncated_episodes(rewards, infos)
            buffer.rewards[step] = rewards
            buffer.episode_starts[step] = self._dones
            self._dones = dones
            observations = np.asarray(next_observations)
            inputs = agent.convert_to_tensor(observations)
        self._observations = observations

        # Each has one row per step and environment, in that order.
        outputs, actions, values = (torch.cat(column) for column in zip(*policy_results, strict=True))
        buffer.values[:] = values.view(step_count, -1).cpu().numpy()
        _, last_values = agent.evaluate_observations(inputs)
        buffer.compute_returns_and_advantage(last_values, self._dones)
        experience = Experience(
            observations=all_inputs.flatten(0, 1),
            actions=actions,
            log_probs=agent.compute_log_probs(outputs, actions),
            values=values,
            advantages=agent.convert_to_tensor(buffer.advantages.flatten()),
            returns=agent.convert_to_tensor(buffer.returns.flatten()),
        )
        if self.has_reset_steps:
            # A reset-only step is marked as an episode start, so no earlier advantage depends on it.
            transition_indices = agent.convert_to_tensor(np.flatnonzero(buffer.episode_starts == 0))
            experience = experience.select_steps(transition_indices)
        return experience, episode_returns

    def _create_advantage_buffer(self, step_count: int) -> RolloutBuffer:
        """Create a buffer that only estimates advantages, so its spaces are minimal placeholders."""
        return RolloutBuffer(
            step_count,
            observation_space=Discrete(1),
            action_space=Discrete(1),
            device="cpu",
            gae_lambda=self.gae_lambda,
            gamma=self.gamma,
            n_envs=self.environments.num_envs,
        )

    def _bootstrap_truncated_episodes(self, rewards: np.ndarray, infos: list[dict]) -> None:
        """Add the discounted value of each truncated episode's terminal observation to `rewards` in place."""
        truncated_indices = [index for index, info in enumerate(infos) if info.get("TimeLimit.truncated")]
        if not truncated_indices:
            return
        terminal_observations = np.stack(
            [infos[index]["terminal_observation"] for index in truncated_indices]
        )
        terminal_inputs = self.agent.convert_to_tensor(terminal_observations)
        _, terminal_values = self.agent.evaluate_observations(terminal_inputs)
        rewards[truncated_indices] += self.gamma * terminal_values.cpu().numpy()

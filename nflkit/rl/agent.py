"""An actor-critic policy with its observation normalization: all that is needed to select actions.

The actor defines a categorical distribution over discrete actions, or a diagonal Gaussian over continuous
ones. The critic estimates the discounted return. An observation becomes an action in these steps:

1. It is standardized by running statistics: by the rollout collector in training, and by `Agent.act`
   otherwise.
2. `preprocess_observations` scales images and one-hot encodes discrete observations.
3. `run_policy` and `normalize_outputs` give log-probabilities or means, the "normalized outputs".
4. `sample_actions` draws from them, and `convert_actions` maps the result into the action space.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor, nn

from nflkit.rl.impala import Impala
from nflkit.utils.validation import require

Architecture = Literal["mlp", "impala"]
# The defaults of `VecNormalize`.
OBSERVATION_CLIP = 10.0
NORMALIZATION_EPSILON = 1e-8
# Per dimension of a standard Gaussian.
GAUSSIAN_LOG_NORMALIZER = math.log(2 * math.pi) / 2
GAUSSIAN_ENTROPY = math.log(2 * math.pi * math.e) / 2


class RunningStatistics(nn.Module):
    """A `RunningMeanStd` that is saved in the state dict. Under DDP, all ranks use that of rank 0."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.running = RunningMeanStd(shape=shape)

    def get_extra_state(self) -> Tensor:
        """Return the mean, variance and count. As buffers, they would be rounded under half precision."""
        mean = self.running.mean
        variance = self.running.var
        sample_count = np.full_like(mean, self.running.count)
        return torch.from_numpy(np.stack([mean, variance, sample_count]))

    def set_extra_state(self, state: Tensor) -> None:
        mean, variance, sample_count = state.cpu().double().numpy().copy()
        self.running.mean = mean
        self.running.var = variance
        self.running.count = sample_count.flat[0]


class Agent(nn.Module):
    """Wraps `policy`, an `ActorCriticPolicy`.

    Its layers are called directly, because `torch.distributions` costs more time than a small network.

    Args:
        observation_space: Space of one environment's observations.
        action_space: Space of one environment's actions.
        architecture: "mlp", "impala", or None for IMPALA on images and an MLP otherwise.
        normalize_observations: Whether to keep running statistics of continuous, non-image observations.

    Attributes:
        policy: The networks, from stable-baselines3.
        statistics: Running mean and variance of the observations, or None. The rollout collector updates
            them, and `act` only reads them.
    """

    def __init__(
        self,
        observation_space: Box | Discrete,
        action_space: Box | Discrete,
        architecture: Architecture | None,
        normalize_observations: bool,
    ) -> None:
        super().__init__()
        is_image = is_image_space(observation_space)
        require(
            is_image or architecture != "impala",
            "policy",
            f'"impala" requires uint8 image observations, got {observation_space}.',
        )
        require(
            is_image or architecture == "mlp" or len(observation_space.shape or ()) < 3,
            "policy",
            "IMPALA, the default for images, requires 3-dimensional uint8 observations in [0, 255], "
            f'got {observation_space}. Convert the observations, or choose "mlp".',
        )
        options: dict[str, Any] = {}
        if is_image and architecture != "mlp":
            options = {"features_extractor_class": Impala, "net_arch": []}
        self.policy = ActorCriticPolicy(observation_space, action_space, lr_schedule=lambda _: 0.0, **options)
        del self.policy.optimizer  # the LightningModule creates its own
        if isinstance(self.policy.features_extractor, Impala):
            self.policy.features_extractor.reset_parameters()
        self.policy.to(memory_format=torch.channels_last)
        self.observation_space = observation_space
        self.action_space = action_space
        self.has_discrete_actions = isinstance(action_space, Discrete)
        self.statistics = None
        if normalize_observations and isinstance(observation_space, Box) and not is_image:
            self.statistics = RunningStatistics(observation_space.shape)

    def preprocess_observations(self, observations: Tensor) -> Tensor:
        """Convert normalized observations to the policy's floating-point inputs."""
        if isinstance(self.observation_space, Discrete):
            observations = observations.flatten() - int(self.observation_space.start)
        inputs: Any = preprocess_obs(observations, self.observation_space)
        inputs = inputs.to(self.policy.value_net.weight.dtype)
        return inputs[:, None] if inputs.ndim == 1 else inputs

    def run_policy(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(n, actions)` logits or means, and the `(n,)` value estimates.

        Regularizers treat the last layer called in a training step as the prediction, so the actor runs last.
        """
        policy = self.policy
        features = policy.features_extractor(inputs)
        critic_features = policy.mlp_extractor.value_net(features)
        values = policy.value_net(critic_features).float().flatten()
        actor_features = policy.mlp_extractor.policy_net(features)
        actor_outputs = policy.action_net(actor_features).float()
        return actor_outputs, values

    def normalize_outputs(self, outputs: Tensor) -> Tensor:
        """Convert logits to log-probabilities. The means of continuous actions are returned unchanged."""
        return outputs.log_softmax(1) if self.has_discrete_actions else outputs

    def evaluate_observations(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action log-probabilities or means, and the values, for normalized observations."""
        outputs, values = self.run_policy(self.preprocess_observations(observations))
        return self.normalize_outputs(outputs), values

    def sample_actions(self, outputs: Tensor) -> Tensor:
        """Sample `(n, 1)` action indices or `(n, actions)` continuous actions from normalized `outputs`."""
        if self.has_discrete_actions:
            return torch.multinomial(outputs.exp(), num_samples=1)
        return outputs + torch.randn_like(outputs) * self.policy.log_std.exp()

    def compute_log_probs(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the `(n,)` log-probabilities of `actions` under normalized `outputs`."""
        if self.has_discrete_actions:
            return outputs.gather(1, actions).flatten()
        log_std = self.policy.log_std
        z_scores = (actions - outputs) / log_std.exp()
        negative_log_densities = z_scores.square() / 2 + log_std + GAUSSIAN_LOG_NORMALIZER
        return -negative_log_densities.sum(dim=1)

    def compute_entropy(self, outputs: Tensor) -> Tensor:
        """Return the mean entropy of the action distributions of normalized `outputs`."""
        if self.has_discrete_actions:
            return -(outputs.exp() * outputs).sum(dim=1).mean()
        return (self.policy.log_std + GAUSSIAN_ENTROPY).sum()

    def convert_actions(self, actions: Tensor) -> np.ndarray:
        """Convert the result of `sample_actions` to elements of the action space."""
        space = self.action_space
        action_array = actions.cpu().numpy()
        if isinstance(space, Discrete):
            return action_array[:, 0] + space.start
        action_array = action_array.reshape(-1, *space.shape)
        return action_array.clip(space.low, space.high).astype(space.dtype)

    def convert_to_tensor(self, observations: np.ndarray) -> Tensor:
        """Move an array to the policy's device. Floats become float32, and integers keep their dtype."""
        dtype = torch.float32 if observations.dtype.kind == "f" else None
        return torch.as_tensor(observations, dtype=dtype, device=self.policy.device)

    @torch.no_grad()
    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        """Return actions in the environment's format for one raw observation or a batch of them."""
        if observations.shape == self.observation_space.shape:
            return self.act(observations[None], deterministic)[0]
        if self.statistics is not None:
            running = self.statistics.running
            std = np.sqrt(running.var + NORMALIZATION_EPSILON)
            z_scores = (observations - running.mean) / std
            observations = z_scores.clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        outputs, _ = self.evaluate_observations(self.convert_to_tensor(observations))
        if not deterministic:
            actions = self.sample_actions(outputs)
        elif self.has_discrete_actions:
            actions = outputs.argmax(dim=1, keepdim=True)
        else:
            actions = outputs
        return self.convert_actions(actions)

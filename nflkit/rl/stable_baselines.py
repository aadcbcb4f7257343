"""The Effective Degree penalty for the on-policy algorithms of stable-baselines3.

Effective Degree is `Σ k·|c_k|`, where `c_k` are the coefficients of a polynomial fitted to the actor's
outputs along a path between two observations. The nodes are the points at which a path is evaluated.

stable-baselines3 has no hook for adding to its loss. So the callback replaces `policy.evaluate_actions`,
which is called once per minibatch, from `_on_training_start` to `_on_training_end`. The replacement attaches
the penalty to the autograd graph of the log-probabilities, and the algorithm's own `backward` then computes
its gradient.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.degree_penalty import DegreePenalty
from nflkit.functional.polynomial_fit import Basis
from nflkit.functional.readout import Readout
from nflkit.functional.schedule import PenaltySchedule
from nflkit.utils.module_state import patch_attributes
from nflkit.utils.random import fork_torch_rng


class _AddAuxiliaryLoss(torch.autograd.Function):
    """Returns a copy of `tensor`. Any loss computed from it has the gradient of `loss + penalty`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, penalty: Tensor) -> Tensor:
        ctx.penalty_gradient = torch.ones_like(penalty)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], ctx.penalty_gradient


class SB3EDRegularizer(BaseCallback):
    """`EDRegularizer` for the actor of stable-baselines3's PPO: `model.learn(steps, SB3EDRegularizer())`.

    Args:
        weight: Coefficient of the penalty in the loss, at least 0, on the same scale as for `nflkit.PPO`.
        start: Fraction of training before the penalty starts, in [0, 1).
        ramp: Fraction of training over which the coefficient then increases from 0 to `weight`, in [0, 1].
        num_paths: Number of paths per batch (int) or fraction of the batch size (float), greater than 0.
        num_nodes: Number of nodes per path, at least 3. It includes anchored endpoints, which need no forward
            pass.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `min(num_nodes -
            1, 40)`.
        normalized: Whether to divide each path's `Σ k·|c_k|` by `Σ |c_k|`.
        basis: Polynomial basis of the fit, "chebyshev" or "legendre".
        random_nodes: Whether to sample new nodes for each path instead of using the Chebyshev nodes.
        components: Number of principal components of each path's outputs to keep, at least 1. None keeps the
            outputs unprojected.

    Raises:
        SettingError: If an argument is out of range.
        UnsupportedModelError: When training starts, if the policy is not an actor-critic policy with Box or
            Discrete spaces.

    Examples:
        >>> from stable_baselines3 import PPO
        >>> from nflkit import SB3EDRegularizer
        >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, device="cpu")
        >>> model.learn(64, callback=SB3EDRegularizer(weight=0.01)).num_timesteps
        64
    """

    def __init__(
        self,
        weight: float = 0.01,
        start: float = 0.2,
        ramp: float = 0.2,
        *,
        num_paths: int | float = DegreePenalty.num_paths,
        num_nodes: int = DegreePenalty.num_nodes,
        max_degree: int | None = None,
        normalized: bool = False,
        basis: Basis = "chebyshev",
        random_nodes: bool = True,
        components: int | None = None,
    ) -> None:
        super().__init__()
        self.schedule = PenaltySchedule(weight, start, ramp)
        self.degree_penalty = DegreePenalty(
            num_paths, num_nodes, max_degree, normalized, basis, random_nodes, components
        )
        self._exit_stack = ExitStack()
        self._call_count = 0

    def _on_training_start(self) -> None:
        policy: Any = self.model.policy
        spaces = (self.model.observation_space, self.model.action_space)
        has_supported_spaces = all(isinstance(space, Box | Discrete) for space in spaces)
        if not hasattr(policy, "action_net") or not has_supported_spaces:
            raise UnsupportedModelError(
                "SB3EDRegularizer requires the actor-critic policy of PPO or A2C with Box or Discrete "
                f"spaces, got {type(policy).__name__} with {type(spaces[0]).__name__} observations and "
                f"{type(spaces[1]).__name__} actions."
            )
        vars(policy).pop("evaluate_actions", None)  # stale patch from an interrupted `learn` call
        evaluate = partial(self._evaluate_actions, policy.evaluate_actions)
        self._exit_stack.enter_context(patch_attributes([(policy, "evaluate_actions", evaluate)]))

    def _on_training_end(self) -> None:
        self._exit_stack.close()

    def _on_step(self) -> bool:
        return True

    def _evaluate_actions(self, evaluate: Callable, observations: Tensor, actions: Tensor) -> tuple:
        """Call the policy's own `evaluate`, and attach the penalty's gradient to its log-probabilities."""
        values, log_probs, entropy = evaluate(observations, actions)
        progress = self.model.num_timesteps / self.locals["total_timesteps"]
        weight = self.schedule.get_weight_at_progress(progress)
        if weight:
            penalty = self._compute_penalty(observations)
            self.logger.record_mean("penalty/ed", penalty.item())
            log_probs = _AddAuxiliaryLoss.apply(log_probs, weight * penalty)
        return values, log_probs, entropy

    def _compute_penalty(self, observations: Tensor) -> Tensor:
        """Return the Effective Degree of the action probabilities or means, on a separate random stream."""
        policy: Any = self.model.policy
        actor = nn.Sequential(
            policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net
        )
        inputs: Any = preprocess_obs(observations, policy.observation_space, policy.normalize_images)
        self._call_count += 1
        seed = (torch.initial_seed() + self._call_count) % 2**63
        with fork_torch_rng(seed, inputs.device):
            if isinstance(policy.action_space, Discrete):
                return self.degree_penalty.compute_network_degree(
                    actor, inputs, Readout("softmax", class_axis=1)
                )
            degree = self.degree_penalty.compute_network_degree(actor, inputs, Readout("identity"))
            return self.degree_penalty.regression_scale * degree

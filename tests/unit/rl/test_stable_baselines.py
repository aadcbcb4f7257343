import pytest
import stable_baselines3
import torch

import nflkit
from nflkit import SB3EDRegularizer


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_regularizer_lowers_actor_degree_without_changing_critic(name):
    def train_and_measure(callback):
        model = stable_baselines3.PPO("MlpPolicy", name, 0.003, 64, 64, 30, max_grad_norm=1e9, seed=0)
        model.learn(64, callback).save("model.zip")
        assert "evaluate_actions" not in vars(model.policy)
        endpoints = torch.tensor(model.rollout_buffer.observations).chunk(2)
        actor = torch.nn.Sequential(model.policy.mlp_extractor.policy_net, model.policy.action_net)
        return nflkit.effective_degree(actor, *endpoints, 8).mean(), model.policy.value_net.weight

    (unpenalized_degree, expected_critic), (penalized_degree, actual_critic) = (
        train_and_measure(None),
        train_and_measure(SB3EDRegularizer(30.0, 0, 0)),
    )
    assert penalized_degree < unpenalized_degree / 2
    assert torch.equal(expected_critic, actual_critic)

from functools import partial

import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from nflkit import PPO, EnvironmentData
from nflkit.rl.collector import RolloutCollector
from nflkit.rl.vector_env import GymnasiumEnvironments
from tests.helpers.environments import StepCounterEnv


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("truncates", [True, False])
def test_advantages_match_definition_in_each_autoreset_mode(mode, truncates):
    def create_vector_env(env_count):
        return SyncVectorEnv([partial(StepCounterEnv, 3, truncates)] * env_count, autoreset_mode=mode)

    agent = PPO(EnvironmentData(create_vector_env).spaces, normalize_observations=False).agent
    collector = RolloutCollector(
        agent, GymnasiumEnvironments(create_vector_env(1), 0), None, gamma=0.9, gae_lambda=0.5
    )
    experience, returns = collector.collect_rollout(12)
    values = agent.evaluate_observations(torch.arange(4.0)[:, None])[1].tolist()
    values[3] *= truncates
    td_errors = [1 + 0.9 * values[time + 1] - values[time] for time in range(3)]
    expected = [sum(0.45**k * error for k, error in enumerate(td_errors[time:])) for time in range(3)]
    episode_count = 3 if mode is AutoresetMode.NEXT_STEP else 4
    assert experience.observations.flatten().tolist() == [0, 1, 2] * episode_count
    assert experience.advantages.tolist() == pytest.approx(expected * episode_count, abs=1e-5)
    assert returns == [3] * episode_count

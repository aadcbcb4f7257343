"""Small Gymnasium environments, and a function that trains PPO on them."""

from functools import partial
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv

from nflkit import PPO, EnvironmentData
from tests.helpers import create_quiet_trainer

SMALL_DATA_OPTIONS = {
    "num_envs": 2,
    "rollout_steps": 16,
    "batch_size": 16,
    "passes": 2,
    "val_episodes": 0,
    "test_episodes": 2,
}


class StepCounterEnv(gymnasium.Env):
    """The observation is the step count, each reward is 1, and an episode ends after `length` steps."""

    observation_space = Box(0, 99, (1,))
    action_space = Discrete(2)

    def __init__(self, length=3, truncates=True):
        self.length = length
        self.truncates = truncates

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        return np.float32([self.time]), 1.0, ended and not self.truncates, ended and self.truncates, {}


class RandomEnv(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space = observations
        self.action_space = actions

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return (
            self.observation_space.sample(),
            float(np.sum(action)),
            self.np_random.random() < 0.2,
            False,
            {},
        )


def create_random_env_factory(observations, actions):
    return lambda env_count: SyncVectorEnv([partial(RandomEnv, observations, actions)] * env_count)


def train_ppo(env, callbacks=(), data_options=SMALL_DATA_OPTIONS, epochs=2, **options):
    torch.manual_seed(0)
    data = EnvironmentData(env, **data_options)
    model = PPO(data.spaces, **options)
    create_quiet_trainer(max_epochs=epochs, callbacks=list(callbacks)).fit(model, data)
    return model


requires_envpool = pytest.mark.skipif(
    not find_spec("envpool"),
    reason="Procgen is not installed: see the [procgen] extra",
)

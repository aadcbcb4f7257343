import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from nflkit import InputError
from tests.helpers.environments import create_random_env_factory, train_ppo


def test_tuple_observations_are_flattened():
    assert train_ppo("Blackjack-v1").hparams["spaces"]["observations"]["shape"] == [45]


def test_multi_discrete_actions_are_rejected():
    with pytest.raises(InputError, match="action space, got MultiDiscrete"):
        train_ppo(create_random_env_factory(Box(0, 1), MultiDiscrete([2, 2])))


def test_float_image_observations_are_rejected():
    with pytest.raises(InputError, match="requires 3-dimensional uint8 observations"):
        train_ppo(create_random_env_factory(Box(0, 1, (8, 8, 3)), Discrete(2)))

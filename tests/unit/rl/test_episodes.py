from functools import partial

import numpy as np
from gymnasium.vector import SyncVectorEnv

from nflkit.rl.episodes import collect_episode_returns
from nflkit.rl.vector_env import GymnasiumEnvironments
from tests.helpers.environments import StepCounterEnv


def test_evaluation_is_not_biased_toward_short_episodes():
    vector = SyncVectorEnv([partial(StepCounterEnv, 1), partial(StepCounterEnv, 9)])
    returns = collect_episode_returns(
        lambda observations: np.zeros(len(observations), int), GymnasiumEnvironments(vector, 0), 5
    )
    assert sorted(returns) == [1, 1, 9, 9, 9]

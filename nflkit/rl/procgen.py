"""The Procgen games (Cobbe et al. 2020), provided by envpool.

They do not return an episode's final observation, so truncation is treated as termination. The published
scores were obtained the same way.
"""

from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete

from nflkit.exceptions import DataUnavailableError, InputError
from nflkit.rl.vector_env import BatchedEnvironments, Transition
from nflkit.utils.validation import get_first_line, import_extra

Difficulty = Literal["easy", "hard"]
GAMES = (
    "bigfish",
    "bossfight",
    "caveflyer",
    "chaser",
    "climber",
    "coinrun",
    "dodgeball",
    "fruitbot",
    "heist",
    "jumper",
    "leaper",
    "maze",
    "miner",
    "ninja",
    "plunder",
    "starpilot",
)
OBSERVATION_SPACE = Box(0, 255, (64, 64, 3), np.uint8)
ACTION_SPACE = Discrete(15)


def open_procgen(
    game: str, difficulty: Difficulty, levels: range, env_count: int, seed: int
) -> BatchedEnvironments:
    """Create `env_count` environments that sample each episode's level from `levels`."""
    options = {"start_level": levels.start, "num_levels": len(levels)}
    try:
        return _ProcgenEnvironments(game, difficulty, env_count, seed, options)
    except InputError as error:  # envpool is missing, which an offline recipe check tolerates
        raise DataUnavailableError(str(error)) from error
    except (ImportError, OSError) as error:
        if ".so" not in str(error):
            raise
        raise DataUnavailableError(
            f"Procgen requires a system library that could not be loaded ({get_first_line(error)}). "
            "On Debian or Ubuntu, run: sudo apt-get install libqt5gui5"
        ) from error


class _ProcgenEnvironments(BatchedEnvironments):
    """An envpool batch of one game, which resets a finished episode within the same step.

    Attributes:
        games: The envpool environments. `close` drops the reference, which frees them.
        levels: The current level of each environment. `reset` and `apply_actions` update it.
    """

    levels: np.ndarray

    def __init__(
        self, game: str, difficulty: str, env_count: int, seed: int, options: dict[str, Any]
    ) -> None:
        envpool = import_extra("envpool", "procgen")
        self.games = envpool.make_gymnasium(
            f"{game.title()}{difficulty.title()}-v0",
            num_envs=env_count,
            seed=seed,
            channel_first=False,
            **options,
        )
        super().__init__(env_count, OBSERVATION_SPACE, ACTION_SPACE)

    def reset(self) -> np.ndarray:
        observations, info = self.games.reset()
        self.levels = info["level_seed"]
        return observations

    def apply_actions(self, actions: np.ndarray) -> Transition:
        observations, rewards, terminated, truncated, _ = self.games.step(actions.astype(np.int32))
        dones = terminated | truncated
        if dones.any():  # otherwise envpool uses the next step to reset
            done_indices = np.flatnonzero(dones).astype(np.int32)
            reset_observations, info = self.games.reset(done_indices)
            observations[info["env_id"]] = reset_observations
            self.levels[info["env_id"]] = info["level_seed"]
        return observations, rewards, dones, [{} for _ in dones]

    def close(self) -> None:
        vars(self).pop("games", None)

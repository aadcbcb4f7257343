"""A gymnasium vector environment, in any autoreset mode, as a `VecEnv` of stable-baselines3.

A `VecEnv` resets a finished episode within the same step. gymnasium has three autoreset modes:

- `SAME_STEP` does so too, and returns the final observation in `info`.
- `DISABLED` never resets, so the adapter does.
- `NEXT_STEP` uses the following step to reset. The adapter sets `has_reset_steps`, so that callers drop it.
"""

from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

Transition = tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]


class BatchedEnvironments(VecEnv):
    """Environments that step together and have no individual access. Subclasses define `apply_actions`.

    Attributes:
        has_reset_steps: Whether the step after the end of an episode only resets and ignores its action.
    """

    has_reset_steps = False
    render_mode: str | None = None

    def apply_actions(self, actions: np.ndarray) -> Transition:
        """Step all environments, and return their `(observations, rewards, dones, infos)`."""
        raise NotImplementedError

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Transition:
        return self.apply_actions(self._actions)

    def get_attr(self, attr_name: str, indices: Any = None) -> list:
        return [getattr(self, attr_name)] * self._count_selected(indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self._count_selected(indices)

    def _count_selected(self, indices: Any) -> int:
        """Return the number of environments that `indices` selects: None for all, one index, or several."""
        if indices is None:
            return self.num_envs
        return 1 if isinstance(indices, int) else len(list(indices))

    def set_attr(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("BatchedEnvironments does not support set_attr on individual environments.")

    def env_method(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "BatchedEnvironments does not support env_method on individual environments."
        )


class GymnasiumEnvironments(BatchedEnvironments):
    """Adds `TimeLimit.truncated` and `terminal_observation` to the info of a truncated episode."""

    def __init__(self, vector_env: VectorEnv, seed: int) -> None:
        self.vector_env = vector_env
        self.render_mode = vector_env.render_mode
        self._initial_seed: int | None = seed
        self._autoreset_mode = AutoresetMode(
            vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        self.has_reset_steps = self._autoreset_mode is AutoresetMode.NEXT_STEP
        super().__init__(
            vector_env.num_envs, vector_env.single_observation_space, vector_env.single_action_space
        )

    def reset(self) -> np.ndarray:
        observations, _ = self.vector_env.reset(seed=self._initial_seed)
        self._initial_seed = None
        return np.array(observations)

    def apply_actions(self, actions: np.ndarray) -> Transition:
        observations, rewards, terminated, truncated, info = self.vector_env.step(actions)
        observations = np.array(observations)  # with copy=False, the next step overwrites them
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in dones]
        for index in np.flatnonzero(truncated & ~terminated):
            if self._autoreset_mode is AutoresetMode.SAME_STEP:
                terminal_observation = info["final_obs"][index]
            else:
                terminal_observation = observations[index]
            infos[index] = {
                "TimeLimit.truncated": True,
                "terminal_observation": np.array(terminal_observation),
            }
        if self._autoreset_mode is AutoresetMode.DISABLED and dones.any():
            reset_observations, _ = self.vector_env.reset(options={"reset_mask": dones})
            observations = np.array(reset_observations)
        return observations, np.array(rewards, np.float32), dones, infos

    def get_images(self) -> list:
        return list(self.vector_env.render() or ())

    def close(self) -> None:
        self.vector_env.close()

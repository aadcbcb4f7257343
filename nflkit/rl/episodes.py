"""Evaluation on full episodes, and video recording."""

import io
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv

from nflkit.exceptions import DataError

MAX_EPISODE_STEPS = 200_000  # Atari's limit is 108,000 frames
ActionFunction = Callable[[np.ndarray], np.ndarray]
VIDEO_FRAME_COUNT = 150
VIDEO_WIDTH = 256
FRAME_MILLISECONDS = 60


class _EvaluationPolicy:
    """The model for `evaluate_policy`. It skips inference for environments with no episodes remaining.

    stable-baselines3's `evaluate_policy` calls `predict` once per step, until every environment has finished
    its share of the episodes.

    Attributes:
        remaining_starts: Episode starts until each environment is finished. `predict` decrements it.
        actions: The last action of each environment, which a finished environment repeats.
        episode_lengths: Steps in each environment's current episode. `predict` updates it.
    """

    def __init__(self, act: ActionFunction, episode_count: int, env_count: int) -> None:
        self.act = act
        # The same division of the episodes as in `evaluate_policy`. The last one ends at one more start.
        episodes_per_env = (episode_count + np.arange(env_count)) // env_count
        self.remaining_starts = episodes_per_env + 1
        self.actions: Any = None
        self.episode_lengths = np.zeros(env_count, int)

    def predict(
        self, observations: np.ndarray, episode_start: np.ndarray, **_: Any
    ) -> tuple[np.ndarray, None]:
        self.remaining_starts -= episode_start
        self.episode_lengths = np.where(episode_start, 0, self.episode_lengths + 1)
        if self.episode_lengths.max() > MAX_EPISODE_STEPS:
            raise DataError(
                f"An evaluation episode exceeded the limit of {MAX_EPISODE_STEPS:,} steps. "
                "Set a time limit on the environment, for example with env_args: {max_episode_steps: 1000}."
            )
        is_active = self.remaining_starts > 0
        if self.actions is None:
            self.actions = self.act(observations)
        elif is_active.any():
            self.actions[is_active] = self.act(observations[is_active])
        return self.actions, None


def collect_episode_returns(act: ActionFunction, environments: VecEnv, episode_count: int) -> list[float]:
    """Run `episode_count` episodes and return their returns.

    Each environment runs a fixed number, because taking the first episodes to finish would favour short ones.
    """
    policy: Any = _EvaluationPolicy(act, episode_count, environments.num_envs)
    returns: Any
    returns, _ = evaluate_policy(policy, environments, episode_count, return_episode_rewards=True, warn=False)
    return [float(value) for value in returns]


# On a headless machine, pygame would print errors while probing for video and audio devices.
@patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
def record_frames(act: ActionFunction, environments: VecEnv) -> list[Image.Image]:
    """Record the observations if they are images, else rendered frames, or nothing without a renderer."""
    space: Any = environments.observation_space
    has_image_observations = is_image_space(space, check_channels=True)
    if not has_image_observations and environments.render_mode != "rgb_array":
        return []
    frames = []
    observations: Any = environments.reset()
    for _ in range(VIDEO_FRAME_COUNT):
        pixels: Any = observations[0] if has_image_observations else environments.get_images()[0]
        if has_image_observations and is_image_space_channels_first(space):
            pixels = np.moveaxis(pixels, 0, -1)
        frames.append(_convert_to_frame(pixels))
        observations, *_ = environments.step(act(observations))
    return frames


def _convert_to_frame(pixels: np.ndarray) -> Image.Image:
    """Convert `(height, width, channels)` uint8 pixels to a palette image that is `VIDEO_WIDTH` wide."""
    is_grayscale = pixels.shape[-1] == 1
    image = Image.fromarray(pixels[..., 0] if is_grayscale else pixels[..., :3])
    height = round(VIDEO_WIDTH * image.height / image.width)
    return image.quantize(method=Image.Quantize.FASTOCTREE).resize((VIDEO_WIDTH, height))


def encode_gif(frames: list[Image.Image]) -> bytes:
    """Encode `frames` as a GIF, as `SummaryWriter.add_video` does, but without requiring moviepy."""
    gif = io.BytesIO()
    frames[0].save(
        gif,
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=FRAME_MILLISECONDS,
        loop=0,
        optimize=False,
    )
    return gif.getvalue()

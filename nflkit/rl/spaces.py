"""Serializable descriptions of spaces, so that a saved policy can be rebuilt without its environment."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from nflkit.utils.validation import require

Spaces = dict[str, dict[str, Any]]


def describe_spaces(observation_space: Space, action_space: Space) -> Spaces:
    """Return JSON-compatible descriptions of the spaces, under the keys "observations" and "actions"."""
    require(
        isinstance(observation_space, Box | Discrete),
        "env",
        f"must have a Box or Discrete observation space, got {type(observation_space).__name__}. "
        "Wrap it in gymnasium.wrappers.FlattenObservation.",
    )
    require(
        isinstance(action_space, Box | Discrete),
        "env",
        f"must have a Box or Discrete action space, got {type(action_space).__name__}.",
    )
    return {"observations": _describe_space(observation_space), "actions": _describe_space(action_space)}


def _describe_space(space: Any) -> dict[str, Any]:
    if isinstance(space, Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    return {
        "low": _describe_bound(space.low),
        "high": _describe_bound(space.high),
        "shape": list(space.shape),
        "dtype": space.dtype.name,
    }


def _describe_bound(bound: np.ndarray) -> Any:
    """Return a scalar if all elements of `bound` are equal, and otherwise a nested list."""
    first_element = bound.flat[0]
    is_uniform = (bound == first_element).all()
    return first_element.tolist() if is_uniform else bound.tolist()


def build_space(description: dict[str, Any]) -> Box | Discrete:
    """Rebuild a space from one of the descriptions that `describe_spaces` returns."""
    if "n" in description:
        return Discrete(**description)
    shape = tuple(description["shape"])
    dtype = description["dtype"]
    low = np.full(shape, description["low"], dtype)
    high = np.full(shape, description["high"], dtype)
    return Box(low, high, shape, dtype)

"""Measure how simple a network is, make it simpler, and prove that it generalizes, with PyTorch Lightning."""

from importlib.util import find_spec
from typing import Any

import lazy_loader

from nflkit.utils.validation import import_extra

# The exports are declared in __init__.pyi and imported lazily, because importing torch takes seconds.
_import_export, _, _export_names = lazy_loader.attach_stub(__name__, __file__)

_RL_EXPORTS = ("EnvironmentData", "PPO", "ProcgenData", "SB3EDRegularizer")
__all__ = [name for name in _export_names if name not in _RL_EXPORTS or find_spec("stable_baselines3")]


def __getattr__(name: str) -> Any:
    if name not in _export_names:
        raise AttributeError(f"module 'nflkit' has no attribute {name!r}")
    if name in _RL_EXPORTS:
        import_extra("stable_baselines3", "rl")
    return _import_export(name)


def __dir__() -> list[str]:
    return __all__

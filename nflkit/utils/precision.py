"""What a Trainer's precision plugin provides."""

from typing import Any


def get_gradient_scaler(trainer: Any) -> Any:
    """Return the `GradScaler` of float16 mixed precision, or None."""
    return getattr(trainer.precision_plugin, "scaler", None)

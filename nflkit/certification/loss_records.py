"""The loss of a compression certificate, in which None stands for the classification error."""

from typing import Any

from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.losses import CUSTOM_LOSS_NAME, BoundedLoss, LossSpec, ZeroOneLoss, create_loss
from nflkit.utils.validation import require


def resolve_loss(spec: LossSpec | None, config: BoundConfig) -> BoundedLoss | None:
    """Create the loss that `spec` names, and check that `config` is compatible with it."""
    loss = None if spec is None else create_loss(spec)
    if loss is None or type(loss) is ZeroOneLoss:
        return None
    require(config.smoothing is None, "smoothing", f"must be None if loss is set, got {config.smoothing}.")
    return loss


def restore_loss(record: dict[str, Any] | None) -> BoundedLoss | None:
    """Rebuild the built-in loss that a certificate stores as `record`."""
    if record is None:
        return None
    require(
        record["name"] != CUSTOM_LOSS_NAME,
        "loss",
        f"is required for a certificate of the custom loss {record.get('class')!r}, got None. "
        "Pass it to nflkit.verify.",
    )
    return create_loss(record)

"""CutMix (Yun et al. 2019), a baseline for Effective Degree."""

import math

import torch
from torch import Tensor

from nflkit.callbacks.mixing import MixingCallback
from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.mixing import Blend

IMAGE_BATCH_NDIM = 4
MAX_CHANNEL_COUNT = 4  # of an image whose channels are its last axis


class CutMix(MixingCallback):
    """Replaces a box in each image by the same box of the image at the other end of the batch.

    The box has a uniformly distributed center, and is clipped to the image. The losses for the two targets
    are weighted by the fractions of pixels that come from their images.

    Args:
        alpha: Parameter of the Beta(alpha, alpha) distribution from which the box's relative area before
            clipping is sampled once per batch, greater than 0.

    Raises:
        SettingError: If `alpha` is not positive.
        UnsupportedModelError: During `fit`, if the network receives no batch of images, the targets are
            dense, or in the cases in which `Mixup` raises it.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, CutMix, ImageData
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[CutMix(alpha=1.0)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> trainer.global_step
        2
    """

    stored_name = "CutMix"
    input_requirement = "a network input of images with shape (batch, channels, height, width)"

    def create_blend(self, fraction: float) -> Blend:
        return _BoxBlend(area=1 - fraction, center=torch.rand(2, dtype=torch.float32).tolist())


class _BoxBlend:
    """Pastes a box of the second image into the first.

    Args:
        area: Area of the box before clipping, as a fraction of the image.
        center: Vertical and horizontal position of its center, each in [0, 1].

    Attributes:
        weight: Fraction of the pixels outside the clipped box. The first `blend_inputs` call on images sets
            it.
    """

    def __init__(self, area: float, center: list[float]) -> None:
        self.weight = 1.0
        self._side = math.sqrt(area)
        self._center = center
        self._has_weight = False

    def blend_inputs(self, first: Tensor, second: Tensor) -> Tensor | None:
        if first.ndim != IMAGE_BATCH_NDIM:
            return None
        is_channels_last = first.shape[3] <= MAX_CHANNEL_COUNT < first.shape[1]
        spatial_axes = (1, 2) if is_channels_last else (2, 3)
        box = [slice(None)] * first.ndim
        for axis, center in zip(spatial_axes, self._center, strict=True):
            box[axis] = self._create_interval(center, first.shape[axis])
        patch = second[tuple(box)]
        blended = first.clone()
        blended[tuple(box)] = patch
        if not self._has_weight:
            self.weight = 1 - patch.numel() / first.numel()
            self._has_weight = True
        return blended

    def check_target(self, source_shape: torch.Size) -> None:
        """Reject a dense target, such as a segmentation mask, which has several non-batch axes."""
        if sum(size > 1 for size in source_shape[1:]) > 1:
            raise UnsupportedModelError(
                f"CutMix requires {CutMix.input_requirement} and one target per image, but a batch tensor of "
                f"shape {tuple(source_shape)} is used in another way. Use Mixup for dense targets and for "
                "inputs that are not images."
            )

    def _create_interval(self, center: float, size: int) -> slice:
        start = max(0.0, center - self._side / 2)
        stop = min(1.0, center + self._side / 2)
        return slice(round(start * size), round(stop * size))

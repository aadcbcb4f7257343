"""The choice of learners for images: a pretrained backbone for photographs, and otherwise a convnet."""

import logging

import numpy as np
import torch

from nflkit.data.image.datasets import ImageDataset
from nflkit.learners.candidate import Candidate
from nflkit.learners.convnet import ACCELERATOR_BUDGET, CPU_BUDGET, fit_convnet
from nflkit.learners.linear_probe import fit_linear_probe, load_backbone
from nflkit.models.factory import Backbone
from nflkit.utils.module_state import get_default_device
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.random import fork_torch_rng
from nflkit.utils.validation import get_first_line

log = logging.getLogger(__name__)

MAX_SMALL_SIDE = 64
# A linear head with a larger validation error suggests images unlike the backbone's, such as house numbers.
MAX_SUFFICIENT_ERROR = 0.1


def fit_image_candidates(
    dataset: ImageDataset,
    class_count: int,
    groups: np.ndarray | None = None,
    pretrained: bool = True,
    device: torch.device | None = None,
    track: ProgressTracker = iterate_without_progress,
) -> list[Candidate]:
    """Fit one or two classifiers to training images.

    Colour or large images get a linear head on DINOv2-small. A convnet is trained from scratch for small
    greyscale images, if the backbone cannot be downloaded, and if the head's validation error is over 10%.

    Args:
        dataset: The training images, without the hold-out. They need not be in memory.
        class_count: Number of classes, at least 2.
        groups: Group key of each image, or None. Inner validation keeps groups intact.
        pretrained: Whether the backbone may be downloaded and used.
        device: Device to train on. None uses an accelerator if there is one.
        track: Reports the progress of each long loop.

    Raises:
        DataError: If a linear head is fitted to fewer than 2 images or groups.
    """
    device = device or get_default_device()
    channels, height, width = dataset.format.shape
    is_small_greyscale = channels == 1 and max(height, width) <= MAX_SMALL_SIDE
    candidates = []
    with fork_torch_rng(0, device):
        backbone = None
        if pretrained and not is_small_greyscale:
            backbone = _load_backbone_if_available(max(height, width), class_count, device)
        if backbone is not None:
            probe = fit_linear_probe(backbone, dataset, class_count, groups, device, track)
            candidates.append(probe)
            if probe.validation_error is not None and probe.validation_error <= MAX_SUFFICIENT_ERROR:
                return candidates
        budget = CPU_BUDGET if device.type == "cpu" else ACCELERATOR_BUDGET
        candidates.append(fit_convnet(dataset, class_count, budget, device, track))
    return candidates


def _load_backbone_if_available(image_side: int, class_count: int, device: torch.device) -> Backbone | None:
    try:
        return load_backbone(image_side, class_count, device)
    except Exception as error:  # the hub's HTTP clients raise exceptions without a common base class
        log.warning("Training a convnet instead of using a pretrained backbone: %s", get_first_line(error))
        return None

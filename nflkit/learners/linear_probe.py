"""Logistic regression on the features of a frozen pretrained backbone.

The backbone is an image network, and its head is its last linear layer. One forward pass records the head's
input for each image. Logistic regression is fitted to those features after centring and scaling, and both
transforms are then folded into the head's weights, so the architecture does not change.
"""

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nflkit.data.image.datasets import ImageDataset
from nflkit.learners.candidate import Candidate, assemble_model
from nflkit.learners.image_batches import iterate_image_batches
from nflkit.learners.logistic import LogisticLearner
from nflkit.learners.validation import (
    MAX_LOGITS,
    Fold,
    compute_error,
    create_folds,
    get_validation_labels,
    sample_indices,
)
from nflkit.models.factory import Backbone, create_backbone
from nflkit.models.preprocessing import Interpolation, Preprocessing
from nflkit.utils.progress import ProgressTracker

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
INTERPOLATION: Interpolation = "bicubic"
FULL_IMAGE_SIZE = 224
REDUCED_IMAGE_SIZE = 168  # 12 patches. At 8, the error on CIFAR-10 is 1.5 times as high.
MAX_REDUCED_SIDE = 64  # on a CPU, images up to this size are enlarged only to the reduced size
CPU_MAX_IMAGES = 8_000
CPU_MIN_IMAGES_PER_CLASS = 20
ACCELERATOR_MAX_IMAGES = 200_000
FEATURE_NORM = 5.0  # root mean square, at which the best penalty is among those that are tried


def load_backbone(image_side: int, class_count: int, device: torch.device) -> Backbone:
    """Load `BACKBONE` for images with a longer side of `image_side`.

    Raises:
        SettingError: If the weights cannot be downloaded.
    """
    is_reduced = device.type == "cpu" and image_side <= MAX_REDUCED_SIDE
    image_size = REDUCED_IMAGE_SIZE if is_reduced else FULL_IMAGE_SIZE
    return create_backbone(BACKBONE, class_count, pretrained=True, image_size=image_size)


def fit_linear_probe(
    backbone: Backbone,
    dataset: ImageDataset,
    class_count: int,
    groups: np.ndarray | None,
    device: torch.device,
    track: ProgressTracker,
) -> Candidate:
    """Fit the head of `backbone` in place, to a sample of `dataset` whose size depends on `device`.

    Args:
        backbone: The result of `load_backbone`.
        dataset: The training images.
        class_count: Number of classes.
        groups: Group key of each image, or None. A group is never in both training and validation.
        device: Device on which the features are computed.
        track: Function that wraps an iterable to report progress.

    Returns:
        The model on the CPU, with its validation error and the arguments that rebuild its architecture.
    """
    assert backbone.image_size is not None
    output_size = (backbone.image_size, backbone.image_size)
    preprocessing = Preprocessing(output_size, *backbone.normalization, INTERPOLATION)
    model = assemble_model(preprocessing, backbone.network).eval()
    head = cast(Any, backbone.network).get_classifier()  # a method of all timm models

    indices = sample_indices(len(dataset), _get_max_images(class_count, device))
    batches = iterate_image_batches(dataset, indices, device, track, "Computing image features")
    features = _compute_head_inputs(model.to(device), head, batches)
    folds = create_folds(len(indices), class_count, None if groups is None else groups[indices])
    validation_error = _fit_head(head, features, dataset.labels[indices].numpy(), folds)
    return Candidate(
        name=f"linear head on {BACKBONE}",
        model=model.cpu(),
        classifier_args={
            "network": BACKBONE,
            "num_classes": class_count,
            "input_shape": list(dataset.format.shape),
            "image_size": backbone.image_size,
            "interpolation": INTERPOLATION,
            "normalization": backbone.normalization,
        },
        validation_error=validation_error,
        assumptions=[
            f"The pretrained backbone {BACKBONE} was not trained or selected on the held-out images. "
            "This cannot be checked, and may be false for images that were published before the backbone."
        ],
    )


def _get_max_images(class_count: int, device: torch.device) -> int:
    max_images = ACCELERATOR_MAX_IMAGES
    if device.type == "cpu":
        max_images = max(CPU_MAX_IMAGES, CPU_MIN_IMAGES_PER_CLASS * class_count)
    return min(max_images, MAX_LOGITS // class_count)


@torch.no_grad()
def _compute_head_inputs(model: nn.Module, head: nn.Linear, batches: Iterable[Tensor]) -> np.ndarray:
    """Run `model` on `batches`, and return the `(images, features)` inputs of its submodule `head`."""
    features = []

    def record_features(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features.append(inputs[0].to("cpu", copy=True))  # a view would keep all tokens in memory

    with head.register_forward_pre_hook(record_features):
        for images in batches:
            model(images)
    return torch.cat(features).numpy()


def _fit_head(head: nn.Linear, features: np.ndarray, labels: np.ndarray, folds: list[Fold]) -> float:
    """Set the weights of `head`, and return its validation error."""
    mean = features.mean(axis=0)
    total_variance = float(features.var(axis=0).sum())
    scale = FEATURE_NORM / math.sqrt(total_variance or 1.0)
    learner = LogisticLearner(scale * (features - mean), labels, head.out_features, folds)
    linear_model = learner.fit_model()
    weight = scale * linear_model.weight
    bias = linear_model.bias - weight @ mean
    head.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    return compute_error(learner.validation_logits, get_validation_labels(labels, folds))

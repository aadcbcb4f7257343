"""Training of a small convnet from scratch, within a budget that depends on the device.

The images are resized once and cached on the device as uint8. Training uses AdamW with a one-cycle schedule,
label smoothing and random shifts. Flips would corrupt classes such as digits, so they are enabled only if the
partly trained network is about as accurate on flipped images.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.data.image.augmentation import convert_to_float, crop_randomly, flip_randomly
from nflkit.data.image.datasets import ImageDataset
from nflkit.learners.candidate import Candidate, assemble_model
from nflkit.learners.image_batches import iterate_image_batches
from nflkit.learners.validation import sample_indices
from nflkit.models.factory import create_backbone
from nflkit.models.preprocessing import Preprocessing
from nflkit.utils.module_state import use_eval_mode
from nflkit.utils.progress import ProgressTracker

NETWORK = "fast_convnet"
MIN_SIDE = 8
MAX_CACHED_BYTES = 2**30
MAX_BATCH_SIZE = 128
MIN_BATCH_SIZE = 32
MIN_STEPS_PER_EPOCH = 32
PEAK_LEARNING_RATE = 3e-3
WARMUP_FRACTION = 0.15
WEIGHT_DECAY = 0.1
LABEL_SMOOTHING = 0.1
AUGMENTED_FRACTION = 0.85  # of the steps. The rest adapt the network to unshifted images.
FLIP_TEST_STEP_DIVISOR = 5  # flip invariance is tested after a fifth of the steps
FLIP_TEST_SIZE = 1024
MIN_FLIPPED_ACCURACY_RATIO = 0.95


@dataclass(frozen=True)
class ConvnetBudget:
    """The size of the network and of its training.

    Attributes:
        width: Number of channels of the first convolution.
        max_side: Side length to which larger images are reduced.
        max_epochs: Maximum number of passes over the images.
        max_examples: Maximum number of images processed in all epochs together.
    """

    width: int
    max_side: int
    max_epochs: int
    max_examples: int


CPU_BUDGET = ConvnetBudget(width=32, max_side=32, max_epochs=20, max_examples=600_000)
ACCELERATOR_BUDGET = ConvnetBudget(width=64, max_side=64, max_epochs=50, max_examples=3_000_000)


def fit_convnet(
    dataset: ImageDataset,
    class_count: int,
    budget: ConvnetBudget,
    device: torch.device,
    track: ProgressTracker,
) -> Candidate:
    """Train on `dataset` with random shifts, and with flips if they preserve the classes.

    Args:
        dataset: The training images. A random sample is used if they exceed `budget` or the cache.
        class_count: Number of classes.
        budget: The size of the network and of its training.
        device: Device to train on.
        track: Function that wraps an iterable to report progress.

    Returns:
        The trained model on the CPU, with the arguments that rebuild its architecture.
    """
    channel_count, height, width = dataset.format.shape
    image_size = None
    if max(height, width) > budget.max_side or min(height, width) < MIN_SIDE:
        image_size = min(max(height, width, MIN_SIDE), budget.max_side)
        height = width = image_size
    network_args = {"width": budget.width}
    backbone = create_backbone(
        NETWORK,
        class_count,
        pretrained=False,
        image_size=image_size,
        input_shape=dataset.format.shape,
        network_args=network_args,
    )
    model = assemble_model(Preprocessing((height, width), *backbone.normalization), backbone.network)

    max_image_count = min(budget.max_examples, MAX_CACHED_BYTES // (channel_count * height * width))
    indices = sample_indices(len(dataset), max_image_count)
    pixels = _load_pixels(dataset, indices, (height, width), device, track)
    _train_model(model.to(device), pixels, dataset.labels[indices].to(device), budget, track)
    classifier_args = {
        "network": NETWORK,
        "num_classes": class_count,
        "input_shape": list(dataset.format.shape),
        "image_size": image_size,
        "network_args": network_args,
    }
    return Candidate("convnet", model.cpu().eval(), classifier_args)


def _load_pixels(
    dataset: ImageDataset,
    indices: np.ndarray,
    size: tuple[int, int],
    device: torch.device,
    track: ProgressTracker,
) -> Tensor:
    """Return the images at `indices` on `device`, as uint8 of shape `(images, channels, *size)`."""
    resize = Preprocessing(size, [0.0], [1.0]).to(device)  # a mean of 0 and a std of 1 do not normalize
    batches = iterate_image_batches(dataset, indices, device, track, "Reading images")
    return torch.cat([(resize(images) * 255).round().byte() for images in batches])


def _train_model(
    model: nn.Module, pixels: Tensor, labels: Tensor, budget: ConvnetBudget, track: ProgressTracker
) -> None:
    """Train `model` in place on the uint8 `pixels`, of shape `(images, channels, height, width)`."""
    batch_size = min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, len(labels) // MIN_STEPS_PER_EPOCH))
    epoch_count = min(budget.max_epochs, budget.max_examples // len(labels))
    batches: list[Tensor] = []
    for _ in range(epoch_count):
        order = torch.randperm(len(labels), device=labels.device)
        batches += order.tensor_split(math.ceil(len(labels) / batch_size))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, len(batches), pct_start=WARMUP_FRACTION, anneal_strategy="linear"
    )
    uses_flips = False
    for step, batch_indices in enumerate(track(batches, "Training a convnet")):
        if step == len(batches) // FLIP_TEST_STEP_DIVISOR:
            uses_flips = is_flip_invariant(model, pixels, labels)
        images = pixels[batch_indices]
        if uses_flips:
            images = flip_randomly(images)
        if step < AUGMENTED_FRACTION * len(batches):
            images = crop_randomly(images)
        logits = model(convert_to_float(images).contiguous(memory_format=torch.channels_last))
        loss = F.cross_entropy(logits, labels[batch_indices], label_smoothing=LABEL_SMOOTHING)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


@torch.no_grad()
def is_flip_invariant(model: nn.Module, pixels: Tensor, labels: Tensor) -> bool:
    """Return whether `model` is about as accurate on the uint8 `pixels` after a horizontal flip."""
    indices = sample_indices(len(labels), FLIP_TEST_SIZE)
    images = convert_to_float(pixels[indices])
    with use_eval_mode(model):
        correct_count = (model(images).argmax(1) == labels[indices]).sum()
        flipped_correct_count = (model(images.flip(3)).argmax(1) == labels[indices]).sum()
    return bool(flipped_correct_count >= MIN_FLIPPED_ACCURACY_RATIO * correct_count)

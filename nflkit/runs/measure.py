"""Complexity measures of a trained classifier, evaluated on a set of images.

- Effective Degree (ED) is `Σ k·|c_k|`, where `c_k` are the coefficients of a polynomial fitted to the outputs
  along the straight path between two images. The nodes are the points at which the path is evaluated, and its
  spectrum is the magnitude of the coefficients by degree.
- Sharpness is the increase of the loss under a small adversarial perturbation of the weights.
- The weight norm is the L2 norm of the parameters.
"""

import logging
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.data.image.augmentation import convert_to_float
from nflkit.data.image.datasets import ImageDataset
from nflkit.data.image.decoding import ImageFormat
from nflkit.data.image.sources import read_images
from nflkit.exceptions import DataError, StorageError, UnsupportedModelError
from nflkit.functional.effective_degree import Estimate, compute_path_spectra
from nflkit.functional.polynomial_fit import compute_spectrum_degree
from nflkit.functional.sharpness import (
    SHARPNESS_BATCH_SIZE,
    compute_plain_and_adaptive_sharpness,
    compute_weight_norm,
)
from nflkit.models.factory import TIMM_PREFIX
from nflkit.runs.predict import StoredClassifier
from nflkit.tasks.classifier import Classifier
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.validation import require, suggest_choice

log = logging.getLogger(__name__)


def measure(
    model: str,
    data: str | Path,
    stage: str | None = None,
    split: str | None = None,
    num_paths: int = 100,
    num_nodes: int = 100,
    max_degree: int | None = None,
    seed: int = 0,
    track: ProgressTracker = iterate_without_progress,
) -> dict[str, Estimate]:
    """Estimate ED, sharpness and the weight norm of a stored or pretrained timm classifier.

    ED is that of the softmax outputs on paths between up to `2 * num_paths` random images. Sharpness is
    measured on the same images.

    Args:
        model: A run or stage directory, or the name of a pretrained timm classifier.
        data: Name of a built-in dataset, or a directory of images.
        stage: The stage of the run to load. Defaults to the last finished stage.
        split: The split to sample images from. Defaults to "train" if `data` has it.
        num_paths: Maximum number of paths, at least 1.
        num_nodes: Number of nodes per path.
        max_degree: Degree of the fitted polynomials, or None to derive it from `num_nodes`.
        seed: Seed for sampling the images.
        track: Function that wraps the batches to show progress.

    Returns:
        The mean and standard error of each measure, by name.
    """
    require(num_paths > 0, "num_paths", f"must be at least 1, got {num_paths}.")
    image_source = read_images(data)
    if split is not None and split not in image_source.splits:
        raise DataError(f"{data} has no {split} split.{suggest_choice(split, image_source.splits)}")
    examples = image_source.splits.get(split or "train") or image_source.select_prediction_images()
    max_path_count = len(examples) // 2
    if max_path_count < 1:
        raise DataError(
            f"Expected at least 2 images in {data}, the endpoints of a path, got {len(examples)}."
        )
    if max_path_count < num_paths:
        log.info("%s has images for %d paths with distinct endpoints.", data, max_path_count)
    if Path(model).expanduser().exists():
        classifier = StoredClassifier.open(model, stage)
    else:
        classifier = _load_timm_classifier(model)

    if not isinstance(classifier.input_format, ImageFormat):
        raise UnsupportedModelError(
            f"{model} does not classify images. Measure it from Python, with nflkit.effective_degree."
        )

    generator = torch.Generator().manual_seed(seed)
    permutation = torch.randperm(len(examples), generator=generator)
    image_count = 2 * min(num_paths, max_path_count)
    images = ImageDataset(examples.select(permutation[:image_count]), classifier.input_format)
    label_names = image_source.match_class_names(classifier.classes) if examples.labels.min() >= 0 else {}
    if not label_names:
        log.info(
            "The data does not have the model's classes, so sharpness is measured on the model's own labels."
        )

    network = classifier.model.requires_grad_(True)
    softmax_network = nn.Sequential(network, nn.Softmax(dim=1))
    parameters = list(network.parameters())
    spectra = []
    sharpnesses = []
    batches = list(torch.arange(len(images)).split(SHARPNESS_BATCH_SIZE))
    for indices in track(batches, "Measuring"):
        pixels, data_labels = images.__getitems__(indices.tolist())
        inputs = convert_to_float(pixels.to(classifier.device))
        with torch.no_grad():
            start, end = inputs.chunk(2)  # the endpoints of each path
            batch_spectra = compute_path_spectra(
                softmax_network, start, end, num_nodes, max_degree, batch_size=classifier.batch_size
            )
            spectra.append(batch_spectra)
            targets = _select_targets(classifier, inputs, data_labels, label_names)
        loss_fn = partial(_compute_loss, network, inputs, targets.to(inputs.device))
        sharpnesses.append(compute_plain_and_adaptive_sharpness(loss_fn, parameters))
    return _compute_estimates(torch.cat(spectra), torch.stack(sharpnesses), parameters)


def _select_targets(
    classifier: StoredClassifier, inputs: Tensor, data_labels: Tensor, label_names: dict[int, str]
) -> Tensor:
    """Return `data_labels` as the model's class indices, or its predictions if `label_names` is empty."""
    if not label_names:
        return classifier.model(inputs).argmax(1)
    class_names = [label_names[label] for label in data_labels.tolist()]
    return torch.tensor([classifier.classes.index(name) for name in class_names])


def _compute_estimates(
    spectra: Tensor, sharpnesses: Tensor, parameters: list[nn.Parameter]
) -> dict[str, Estimate]:
    """Average the spectra of all paths, and the `(batches, 2)` plain and adaptive sharpness values."""
    sharpness, adaptive_sharpness = sharpnesses.T
    return {
        "ed_raw": Estimate.from_samples(compute_spectrum_degree(spectra)),
        "ed_normalized": Estimate.from_samples(compute_spectrum_degree(spectra, normalized=True)),
        "sharpness": Estimate.from_samples(sharpness),
        "adaptive_sharpness": Estimate.from_samples(adaptive_sharpness),
        "weight_norm": Estimate(compute_weight_norm(parameters).item(), 0.0),
    }


def _compute_loss(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(network(inputs), labels)


def _load_timm_classifier(name: str) -> StoredClassifier:
    """Load a pretrained timm classifier with its input format, and its class names if they are ImageNet's."""
    model_name = name.removeprefix(TIMM_PREFIX)
    try:
        config = timm.get_pretrained_cfg(model_name)
    except RuntimeError:  # an unknown tag after the dot
        config = None
    if config is None or not config.num_classes:
        hint = suggest_choice(model_name, timm.list_models(pretrained=True))
        raise StorageError(f"{name!r} is neither a run directory nor a pretrained timm classifier.{hint}")
    model = Classifier(TIMM_PREFIX + model_name, config.num_classes, pretrained=True).eval()
    subset = timm.data.infer_imagenet_subset({"num_classes": config.num_classes})
    classes = timm.data.ImageNetInfo(subset).label_names() if subset else []
    return StoredClassifier(
        model, list(classes), ImageFormat(3, *config.input_size[1:], crop=config.crop_pct)
    )

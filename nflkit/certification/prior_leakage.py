"""Detection of training in a prior that is declared untrained.

The prior is the module before training. Its weights cost no bits in the bound, so they must not have been
fitted to the evaluated examples. Shuffling the elements of each parameter keeps their distribution and
removes what was learned, which gives the baseline for an untrained module.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.certification.evaluation import (
    Predict,
    compute_logits,
    evaluate_model,
)
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.losses import BoundedLoss
from nflkit.certification.prior import PriorState

# A prior is trained if its accuracy is MAJORITY_Z_SCORE standard errors above the majority class's, and
# either its cross-entropy is below CONFIDENT_ENTROPY_FRACTION of the labels' entropy, or its accuracy is
# SHUFFLED_Z_SCORE standard deviations above that of SHUFFLE_COUNT permutations of its weights.
MAJORITY_Z_SCORE = 3
CONFIDENT_ENTROPY_FRACTION = 0.35
SHUFFLED_Z_SCORE = 4
SHUFFLE_COUNT = 20
_REMEDY = (
    'Use a new module or, if it was trained only on other examples, set prior to "other-data" or "held-out".'
)


def find_trained_batch_norm(prior: PriorState) -> Iterator[str]:
    """Detect a BatchNorm layer that has seen data, and whose statistics will not be recomputed."""
    for name, tensor in prior.tensors.items():
        layer, _, attribute = name.rpartition(".")
        if attribute == "num_batches_tracked" and tensor > 0 and layer not in prior.calibrated_layers:
            yield f'prior="untrained", but {layer} is frozen with statistics of some data. Use a new module.'
            return


def find_trained_classifier(
    module: nn.Module, predict: Predict, batches: list[tuple[Any, Tensor]]
) -> Iterator[str]:
    """Detect a prior that already fits the labels.

    A random network can be accurate on easy data, so the baseline is `module` with its weights shuffled.
    """
    labels = torch.cat([labels for _, labels in batches])

    def collect_logits() -> Tensor:
        return torch.cat([compute_logits(module, predict, inputs, len(labels)) for inputs, labels in batches])

    def compute_accuracy(outputs: Tensor) -> float:
        return (outputs.argmax(1) == labels).float().mean().item()

    _, class_sizes = labels.unique(return_counts=True)
    class_fractions = class_sizes / len(labels)
    logits = collect_logits()
    accuracy = compute_accuracy(logits)
    standard_error = 0.5 / math.sqrt(len(labels))  # the maximum for a proportion
    if accuracy <= class_fractions.max() + MAJORITY_Z_SCORE * standard_error:
        return

    exceeds_baseline = _exceeds_shuffled_baseline(
        module, lambda: compute_accuracy(collect_logits()), standard_error
    )
    label_entropy = -(class_fractions * class_fractions.log()).sum()
    is_confident = F.cross_entropy(logits, labels) < CONFIDENT_ENTROPY_FRACTION * label_entropy
    if is_confident or exceeds_baseline:
        yield (
            f'prior="untrained", but the starting weights already classify {accuracy:.0%} of the '
            f"examples. {_REMEDY}"
        )


def find_trained_model(
    module: nn.Module, predict: Predict, data: EvaluationSet, loss: BoundedLoss
) -> Iterator[str]:
    """Detect a prior whose `loss` is far below that of the same module with its weights shuffled."""
    counts = evaluate_model(module, predict, data, loss)
    assert counts.loss_range is not None
    min_loss, max_loss = counts.loss_range
    standard_error = 0.5 * (max_loss - min_loss) / math.sqrt(len(data))

    def compute_score() -> float:
        return -evaluate_model(module, predict, data, loss).error_rate

    if _exceeds_shuffled_baseline(module, compute_score, standard_error):
        yield (
            f'prior="untrained", but the starting weights have a loss of only {counts.error_rate:.4g}. '
            f"{_REMEDY}"
        )


def _exceeds_shuffled_baseline(module: nn.Module, compute_score: Callable[[], float], min_std: float) -> bool:
    """Return whether the score is an outlier among those of shuffled weights. It modifies `module`."""
    score = compute_score()
    shuffled_scores = []
    generator = torch.Generator().manual_seed(0)
    for _ in range(SHUFFLE_COUNT):
        _shuffle_parameters(module, generator)
        shuffled_scores.append(compute_score())
    baseline = torch.tensor(shuffled_scores)
    return score > baseline.mean().item() + SHUFFLED_Z_SCORE * max(baseline.std().item(), min_std)


def _shuffle_parameters(module: nn.Module, generator: torch.Generator) -> None:
    for parameter in module.parameters():
        order = torch.randperm(parameter.numel(), generator=generator)
        shuffled = parameter.flatten()[order]
        parameter.copy_(shuffled.view_as(parameter))

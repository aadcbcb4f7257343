"""Smooth surrogate loss for the error count of a sparse head, a linear classifier with few nonzero weights.

    loss = Σ_examples (1 − p^q) / q + Σ_weights ridge[feature] · weight² / 2

Here `p` is the target class's probability and `q` is `LOSS_EXPONENT` (Zhang and Sabuncu 2018). Unlike
cross-entropy the loss is bounded, so no weights are spent on examples that stay misclassified. An entry is
the position of a nonzero weight. A `Head` has real values, and a `HeadMessage` is its stored, integer form.

Tensors with an example dimension are on the features' device. The others are small and stay on the host, as
does the generator, so that the random numbers are the same on every device.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.compression.sparse.codec import HeadMessage, HeadShape

LOSS_EXPONENT = 0.7
RIDGE = 0.5
CLASS_PSEUDOCOUNT = 0.5  # keeps the initial bias of an absent class finite
# The loss's optimal logits are the true log-probabilities divided by 1 − q, less what the ridge shrinks.
CALIBRATION_SCALES = (1 - LOSS_EXPONENT, 0.6, 1.0)
# With more classes, the search ignores the curvature between classes and evaluates fewer alternatives.
MAX_COUPLED_CLASSES = 128


@dataclass(frozen=True)
class Head:
    """Sparse linear head with real-valued weights, applied to centred features.

    Attributes:
        weight_indices: Flat indices `feature · class_count + class` of the weights, on the host.
        values: Bias of each class, followed by the weight of each entry, on the host.
        logits: Tensor of shape `(classes, examples)`, on the features' device.
    """

    weight_indices: Tensor
    values: Tensor
    logits: Tensor


class Objective:
    """Surrogate loss of a sparse head on fixed examples.

    Args:
        features: Tensor of shape `(features, examples)`. It is not copied, and is centred in place if
            `shape.has_bias` is true.
        labels: Class indices of shape `(examples,)`, on the device of `features`.
        shape: Dimensions of the head.

    Attributes:
        features: The centred features, of shape `(features, examples)`.
        feature_means: What was subtracted from them, of shape `(features,)`. It is zero without a bias.
        ridge: Coefficient of the L2 penalty on each feature's weights, of shape `(features,)`.
        one_hot: The labels, of shape `(classes, examples)`.
        class_example_counts: Number of examples of each class, of shape `(classes,)`.
        has_many_classes: Whether there are more than `MAX_COUPLED_CLASSES` classes.
        generator: Source of all the search's random numbers, and the only state that changes.
    """

    def __init__(self, features: Tensor, labels: Tensor, shape: HeadShape) -> None:
        self.shape = shape
        self.class_count = shape.class_count
        self.has_many_classes = shape.class_count > MAX_COUPLED_CLASSES
        self.labels = labels
        self.device = features.device
        feature_means = features.mean(1) * shape.has_bias
        self.feature_means = feature_means.cpu()
        self.features = features.sub_(feature_means[:, None])
        variance = torch.linalg.vector_norm(features, dim=1).cpu().square() / len(labels)
        positive_variances = variance[variance > 0]
        # Large weights cost bits. Clamp to the median, or low-variance features would get very large weights.
        min_variance = positive_variances.median() if len(positive_variances) else 1.0
        self.ridge = RIDGE * variance.clamp(min=min_variance)
        self.one_hot = features.new_zeros(self.class_count, len(labels)).scatter_(0, labels[None], 1)
        self.class_example_counts = self.one_hot.sum(1).cpu()
        self.generator = torch.Generator().manual_seed(0)

    def gather_targets(self, values: Tensor) -> Tensor:
        """Return each example's value for its target class, from `values` of shape `(classes, examples)`."""
        return values.gather(0, self.labels[None]).squeeze(0)

    def create_empty_head(self) -> Head:
        """Return a head without weights, whose biases match the class frequencies."""
        log_counts = (self.class_example_counts + CLASS_PSEUDOCOUNT).log()
        biases = (log_counts - log_counts[0]) * self.shape.has_bias
        return self.create_head(weight_indices=torch.arange(0), values=biases)

    def create_head(self, weight_indices: Tensor, values: Tensor) -> Head:
        """Create a `Head` and compute its logits. See that class for the layout of the arguments."""
        values = values.float()
        biases = values[: self.class_count, None].to(self.device)
        if not len(weight_indices):
            return Head(weight_indices, values, biases.repeat(1, len(self.labels)))
        weights = values[self.class_count :]
        order, group_sizes = group_by_class(weight_indices % self.class_count, self.class_count)
        feature_indices = weight_indices[order] // self.class_count
        class_offsets = group_sizes.cumsum(0) - group_sizes
        # Each class is one bag: a weighted sum of rows of `self.features`, which are not copied.
        logits = F.embedding_bag(
            feature_indices.to(self.device),
            weight=self.features,
            offsets=class_offsets.to(self.device),
            mode="sum",
            per_sample_weights=weights[order].to(self.device),
        )
        return Head(weight_indices, values, logits.add_(biases))

    def compute_logits(self, message: HeadMessage) -> Tensor:
        """Return the logits of `message` in units of `message.step`."""
        weight_indices = torch.from_numpy(message.weight_indices)
        multiples = torch.from_numpy(message.multiples).float()
        omitted_count = self.class_count - len(message.biases)
        bias_multiples = F.pad(torch.from_numpy(message.biases), (omitted_count, 0))
        biases = bias_multiples * 2.0**message.bias_shift
        # The message applies to uncentred features, so the biases absorb the means.
        mean_logits = multiples * self.feature_means[weight_indices // self.class_count]
        biases.index_add_(0, weight_indices % self.class_count, mean_logits)
        return self.create_head(weight_indices, torch.cat([biases, multiples])).logits

    def compute_loss(self, head: Head) -> float:
        """Return the surrogate loss, summed over the examples, plus the ridge penalty on the weights."""
        log_probabilities = self.gather_targets(head.logits.log_softmax(0))
        powered_probabilities = log_probabilities.mul_(LOSS_EXPONENT).exp_()
        data_loss = (1 - powered_probabilities).sum().cpu() / LOSS_EXPONENT
        weights = head.values[self.class_count :]
        penalty = self.ridge[head.weight_indices // self.class_count] @ weights.square() / 2
        return float(data_loss + penalty)

    def compute_ridge_derivatives(self, head: Head, weight_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ridge penalty's gradient and curvature for the biases and `weight_indices`.

        `weight_indices` must start with `head.weight_indices`.
        The biases have no penalty, so their curvature only damps.
        """
        weight_curvatures = self.ridge[weight_indices // self.class_count]
        weights = F.pad(head.values[self.class_count :], (0, len(weight_indices) - len(head.weight_indices)))
        gradient = F.pad(weight_curvatures * weights, (self.class_count, 0))
        return gradient, F.pad(weight_curvatures, (self.class_count, 0), value=RIDGE)

    def compute_error_rate(self, logits: Tensor) -> float:
        """Return the fraction of misclassified examples. Ties and NaN logits count as errors."""
        other_logits = logits.scatter(0, self.labels[None], -torch.inf)
        is_correct = self.gather_targets(logits) > other_logits.amax(0)
        return 1 - int(is_correct.sum()) / len(self.labels)

    def compute_majority_error(self) -> float:
        """Return the error rate of always predicting the most frequent class."""
        return 1 - float(self.class_example_counts.max()) / len(self.labels)

    def compute_log_loss(self, logits: Tensor) -> float:
        """Return the mean cross-entropy in nats."""
        # `cross_entropy` has no deterministic CUDA kernel for this layout.
        return -float(self.gather_targets(logits.log_softmax(0)).mean())

    def estimate_label_bits(self, head: Head) -> float:
        """Estimate the code length of all labels, given the calibrated predictions of `head`."""
        log_loss = min(self.compute_log_loss(scale * head.logits) for scale in CALIBRATION_SCALES)
        return len(self.labels) * log_loss / math.log(2)


def group_by_class(classes: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the stable argsort of `classes` and the number of its elements in each class."""
    return classes.argsort(stable=True), classes.bincount(minlength=class_count)

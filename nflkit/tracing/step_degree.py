"""The Effective Degree penalty of a traced step, anchored and scaled according to the step's loss.

Effective Degree (Zhang et al. 2026) measures how far a network is from a low-degree polynomial. The network
is evaluated at several positions (*nodes*) on a *path* between two examples, and a polynomial with
coefficients `c_k` is fitted to its outputs. The degree is `Σ k·|c_k|`. An *anchored* path takes the two
examples' targets as the values at its endpoints. A *box* path grows a rectangle of one image inside the
other, and a *linear* one blends them.

A `Step` is a recorded training step, which provides the network, the targets and the kind of loss.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from nflkit.exceptions import SettingError, UnsupportedModelError
from nflkit.functional.degree_penalty import DegreePenalty, PathTargets
from nflkit.functional.paths import MIN_IMAGE_SIDE, is_image_batch
from nflkit.tracing.single_example import PairedStep, pair_examples
from nflkit.tracing.step import Step
from nflkit.utils.validation import require, require_choice

SEED_KEY = "EDRegularizer"  # shared by the callback and custom loops, so that both sample the same paths

PathArgument = Literal["auto", "linear", "box"]
WeightArgument = float | Literal["auto"]


def count_positions(step: Step) -> int:
    """Return the number of predictions for one example, such as its tokens, pixels or binary labels."""
    value_count = step.outputs.numel() // step.size
    if step.readout.outputs == "softmax":
        return value_count // step.outputs.shape[step.readout.class_axis]
    return value_count


def predicts_whole_images(step: Step) -> bool:
    """Whether the inputs are images, and the predictions are not made for each pixel."""
    has_label_vector = step.readout.outputs != "softmax" and step.outputs.ndim == 2
    return is_image_batch(step.inputs) and (has_label_vector or count_positions(step) == 1)


def resolve_path_argument(path: PathArgument, weight: WeightArgument) -> PathArgument:
    """Validate both arguments. A fixed weight is calibrated for the paper's paths, so "auto" keeps those."""
    require_choice(path, get_args(PathArgument), "path")
    is_valid_weight = weight == "auto" or not isinstance(weight, str)
    require(is_valid_weight, "weight", f'must be a number or "auto", got {weight!r}.')
    return "linear" if path == "auto" and weight != "auto" else path


@dataclass(frozen=True)
class StepDegreePenalty:
    """Applies `degree_penalty` to a traced step.

    Attributes:
        degree_penalty: The penalty, whose `path` is replaced.
        anchor: Whether the targets are the values at the endpoints. If None, only class targets are.
        path: The shape of the paths. "auto" gives boxes wherever they are defined.
    """

    degree_penalty: DegreePenalty
    anchor: bool | None = None
    path: PathArgument = "linear"

    def __call__(self, step: Step) -> Tensor:
        """Return the penalty. It is 0 for a remainder of one example in a run with larger batches."""
        paired_step = pair_examples(step)
        if paired_step is None:
            return torch.zeros((), device=next(step.module.parameters()).device)
        step = paired_step
        degree_penalty = self.resolve_penalty(step)
        degree = degree_penalty(step.along, step.size, step.readout, self.get_targets(step))
        return degree * self.compute_scale(step) if step.is_regression else degree

    def resolve_penalty(self, step: Step) -> DegreePenalty:
        """Return `degree_penalty` with the shape and the number of paths that suit `step`."""
        penalty = self.degree_penalty
        if self.has_box_paths(step):
            penalty = replace(penalty, path="box")
        if isinstance(step, PairedStep) and isinstance(penalty.num_paths, float):
            penalty = replace(penalty, num_paths=1)  # there is only one pair
        return penalty

    def has_box_paths(self, step: Step) -> bool:
        """Whether `step` gets box paths. Raise `SettingError` if they are requested but undefined."""
        if self.path == "linear":
            return False
        # Along a box path, the label of a pixel changes in one step, which has a high degree.
        is_defined = predicts_whole_images(step)
        if self.path == "box" and not is_defined:
            raise SettingError(
                "path",
                f'"box" requires (examples, channels, height, width) inputs with sides of at least '
                f"{MIN_IMAGE_SIDE} and predictions for whole images, got inputs {tuple(step.inputs.shape)} "
                f'and predictions {tuple(step.outputs.shape)}. Pass path="linear".',
            )
        return is_defined

    def get_targets(self, step: Step) -> PathTargets:
        anchor_targets = step.targets if self.is_anchored(step) else []
        return PathTargets(anchor_targets, step.target_weights, step.label_smoothing)

    def is_anchored(self, step: Step) -> bool:
        """Whether the endpoints take the targets as values. Raise if `anchor` is True without targets."""
        if self.anchor is None:
            return bool(step.targets) and not step.is_regression
        if self.anchor and not step.targets:
            raise UnsupportedModelError(
                "anchor=True requires targets, but the step passes none to a known loss function. Use a loss "
                "from torch.nn, declare yours with register_loss, or pass anchor=False."
            )
        return self.anchor

    def compute_scale(self, step: Step) -> Tensor | float:
        """Return the factor on the degree. It is a tensor only if the step minimizes the squared error."""
        if not step.is_regression:
            return 1.0
        if step.has_squared_loss and step.targets:
            return self.degree_penalty.compute_squared_error_scale(step.outputs, step.targets)
        return self.degree_penalty.regression_scale

"""The result of a learner, and the size of the hold-out that it is certified on."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

# A small table's bound is dominated by its confidence interval, and a large one's by the error itself.
HOLDOUT_FRACTIONS = {500: 0.35, 30_000: 0.25, 1_000_000: 0.15}


@dataclass(frozen=True)
class Candidate:
    """A fitted classifier.

    Attributes:
        name: Description of the learner, for the user.
        model: The classifier, on the CPU and in eval mode. It maps a DataModule's inputs to logits.
        classifier_args: JSON-serializable arguments of a `Classifier` that loads `model.state_dict()`.
        validation_error: Error on the training examples that were used for tuning, or None without tuning.
        assumptions: Sentences that a certificate of this model must state.
        column_importances: Fraction of the model's effect for each column that it uses, in descending order.
    """

    name: str
    model: nn.Module
    classifier_args: dict[str, Any]
    validation_error: float | None = None
    assumptions: list[str] = field(default_factory=list)
    column_importances: dict[str, float] = field(default_factory=dict)


def assemble_model(preprocessing: nn.Module, network: nn.Module) -> nn.Sequential:
    """Combine the modules under the names that they have in a `Classifier`."""
    return nn.Sequential(OrderedDict(preprocessing=preprocessing, network=network))


def choose_holdout_fraction(unit_count: int) -> float:
    """Return the fraction of `unit_count` independent examples or groups to hold out for the bound."""
    log_counts = np.log(list(HOLDOUT_FRACTIONS))
    return float(np.interp(np.log(unit_count), log_counts, list(HOLDOUT_FRACTIONS.values())))

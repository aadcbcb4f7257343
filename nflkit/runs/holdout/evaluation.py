"""Evaluation of a run's classifier on labeled examples. Issuing and verifying both use it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nflkit.certification.evaluation import call_module
from nflkit.certification.holdout.evaluation import Evaluation, evaluate_model
from nflkit.certification.holdout.evidence import HoldoutEvidence
from nflkit.data.image.augmentation import convert_to_float
from nflkit.data.image.decoding import ImageFormat
from nflkit.runs.holdout.examples import CheckedExamples, LabeledExamples, split_examples
from nflkit.runs.holdout.storage import HoldoutSettings
from nflkit.runs.predict import StoredClassifier


class RunModule(nn.Module):
    """A run's model, with the scaling of pixels and the selection of logits that `nflkit predict` applies."""

    def __init__(self, classifier: StoredClassifier) -> None:
        super().__init__()
        self.model = classifier.model
        self.class_count = len(classifier.classes)
        self.takes_images = isinstance(classifier.input_format, ImageFormat)

    def forward(self, inputs: Any = None, **named_inputs: Any) -> Tensor:
        if self.takes_images and inputs.dtype == torch.uint8:
            inputs = convert_to_float(inputs)
        return call_module(self.model, named_inputs or inputs)[:, : self.class_count]


def evaluate_classifier(classifier: StoredClassifier, examples: LabeledExamples) -> Evaluation:
    return evaluate_model(
        RunModule(classifier), examples.create_loader(classifier), classes=classifier.classes
    )


def collect_evidence(
    classifier: StoredClassifier, model_file: Path, settings: HoldoutSettings, data: CheckedExamples
) -> HoldoutEvidence:
    """Evaluate `classifier`, which `model_file` stores, on the part of `data` that `settings` holds out."""
    held_out = data.examples
    if settings.holdout_fraction is not None:
        _, held_out = split_examples(held_out, settings.holdout_fraction)
    test_examples = data.test_examples
    return HoldoutEvidence(
        evaluation=evaluate_classifier(classifier, held_out),
        config=settings.create_config(data.checks, model_file),
        groups=held_out.groups,
        periods=held_out.compute_periods(),
        test_evaluation=evaluate_classifier(classifier, test_examples) if test_examples else None,
        test_groups=test_examples.groups if test_examples else None,
    )

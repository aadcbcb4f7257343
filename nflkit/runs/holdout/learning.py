"""Fitting the learners to the training examples, and selecting one by its held-out error.

A learner is a model family with its training procedure, and a candidate is one fitted model. A card is the
metadata with which a model is stored: its constructor arguments, its classes and its input format.
"""

from dataclasses import dataclass, replace

import torch

from nflkit.certification.holdout.sampling import SamplingUnits
from nflkit.data.image.datamodule import ImageData
from nflkit.data.image.datasets import ImageDataset, LabeledImages
from nflkit.data.tabular.datamodule import TableData, TableDataset
from nflkit.learners.candidate import Candidate
from nflkit.learners.images import fit_image_candidates
from nflkit.learners.table_features import fit_table_encoding
from nflkit.learners.tables import fit_table_candidates
from nflkit.models.serialization import ModelCard
from nflkit.runs.holdout.evaluation import evaluate_classifier
from nflkit.runs.holdout.examples import LabeledExamples
from nflkit.runs.predict import StoredClassifier
from nflkit.utils.io import to_record
from nflkit.utils.progress import ProgressTracker


@dataclass(frozen=True)
class FittedModel:
    """A learner's `candidate`, and the `card` with which it is stored."""

    candidate: Candidate
    card: ModelCard

    def create_classifier(self) -> StoredClassifier:
        return StoredClassifier.from_card(self.candidate.model, self.card)


def fit_models(
    data: TableData | ImageData,
    examples: LabeledExamples,
    device: torch.device | None,
    track: ProgressTracker,
) -> list[FittedModel]:
    """Fit the learners, and a table's encoding, to `examples` alone.

    Args:
        data: The DataModule that `examples` come from.
        examples: The training examples.
        device: Device to train image models on, or None for the default.
        track: Reports the progress of each long loop.
    """
    card = ModelCard({}, data.classes, provenance=data.get_dataset_info().provenance)
    if isinstance(data, TableData):
        candidates, card = _fit_table_models(data, examples, card)
    else:
        card = replace(card, image_format=to_record(data.image_format))
        candidates = fit_image_candidates(
            _copy_images(examples), data.num_classes, examples.groups, device=device, track=track
        )
    models = []
    for candidate in candidates:
        spec = {"class_path": "nflkit.Classifier", "init_args": candidate.classifier_args}
        models.append(FittedModel(candidate, replace(card, spec=spec)))
    return models


def _fit_table_models(
    data: TableData, examples: LabeledExamples, card: ModelCard
) -> tuple[list[Candidate], ModelCard]:
    """Fit an encoding and the learners, and return the candidates and `card` with that encoding."""
    dataset = examples.dataset
    assert isinstance(dataset, TableDataset)
    target = data.encoding.layout.target
    rows = examples.indices
    encoding = fit_table_encoding(
        dataset.table, target, data.find_excluded_columns(target), rows, data.notation
    )
    groups = None
    if examples.groups is not None:
        groups = torch.zeros_like(dataset.labels).numpy()
        groups[rows] = examples.compute_unit_indices()
    encoded = encoding.encode(dataset.table)
    candidates = fit_table_candidates(encoding, encoded, dataset.labels, rows, data.num_classes, groups)
    return candidates, replace(card, table_encoding=encoding.to_dict())


def _copy_images(examples: LabeledExamples) -> ImageDataset:
    dataset = examples.dataset
    assert isinstance(dataset, ImageDataset)
    images = LabeledImages(dataset.images, dataset.labels).select(torch.from_numpy(examples.indices))
    return ImageDataset(images, dataset.format)


def select_best_model(models: list[FittedModel], held_out: LabeledExamples) -> FittedModel:
    """Return the model with the lowest held-out error. Its certificate must pay for all of `models`."""
    if len(models) == 1:
        return models[0]
    units = SamplingUnits.from_groups(held_out.groups, len(held_out.indices))

    def compute_error(model: FittedModel) -> float:
        losses = evaluate_classifier(model.create_classifier(), held_out).losses
        return float(units.compute_means(losses).mean())

    return min(models, key=compute_error)

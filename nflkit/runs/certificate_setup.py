"""Configuration of `PACBayesBound` from a run's model spec and the provenance of its initial weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from nflkit.callbacks.pac_bayes_bound import PACBayesBound
from nflkit.certification import serialization
from nflkit.config import instantiation
from nflkit.models.serialization import ModelCard, find_model, read_card
from nflkit.tasks.classifier import Classifier
from nflkit.utils.validation import require


def find_bound_callbacks(trainer: Any) -> list[PACBayesBound]:
    return [callback for callback in trainer.callbacks if isinstance(callback, PACBayesBound)]


def check_prior(bound: PACBayesBound, card: ModelCard) -> None:
    """Validate the declared prior against the recipe's initial weights and their training splits."""
    arguments = card.spec.get("init_args", {})
    is_trained = bool(_get_initial_weights(card) or arguments.get("pretrained"))
    require(
        not is_trained or bound.config.prior != "untrained",
        "model",
        'must not set weights or pretrained when the bound has prior="untrained". '
        'Use prior="other-data" or prior="held-out".',
    )
    split = card.provenance
    if split is None:
        return
    for inherited_split in split.inherited:
        require(
            not inherited_split.may_overlap_training(split),
            "model.init_args.weights",
            "were trained on examples that would be counted by the certificate: their train_part is "
            f"{list(inherited_split.train_part)}, and this stage's is {list(split.train_part)}. Give the "
            "stages disjoint train_parts with the same test_fraction and train_size.",
        )


def add_weight_provenance(card: ModelCard) -> ModelCard:
    """Return `card` with the training splits of its initial weights added to its provenance."""
    weights = _get_initial_weights(card)
    if not weights or card.provenance is None:
        return card
    parent = read_card(find_model(weights)).provenance
    return card if parent is None else replace(card, provenance=card.provenance.inherit_from(parent))


def _get_initial_weights(card: ModelCard) -> str | None:
    is_classifier = issubclass(instantiation.import_class(card.spec["class_path"]), Classifier)
    return card.spec["init_args"].get("weights") if is_classifier else None


def configure_bound(bound: PACBayesBound, model: LightningModule, card: ModelCard, directory: Path) -> None:
    """Set the output directory of `bound`, and the metadata that `nflkit verify` needs."""
    # Remove any certificate left by an attempt that was killed before the stage finished.
    (directory / serialization.CERTIFICATE_FILE).unlink(missing_ok=True)
    bound.dirpath = bound.dirpath or directory
    bound.card = card.make_standalone(model)

"""The model file of a hold-out run, whose metadata has the settings of its certificate.

A hold-out certificate bounds the error from examples that were excluded from training. It has the digest of
this file, so neither the weights nor the settings can change undetected. The card is the rest of the
metadata: the architecture, the classes and the input format.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from safetensors import safe_open
from torch import nn

from nflkit.certification.holdout.certificate import Check
from nflkit.certification.holdout.issuing import HoldoutConfig
from nflkit.exceptions import StorageError
from nflkit.models.serialization import MODEL_FILE, VERSION, ModelCard, write_tensors
from nflkit.utils.io import Key, from_record, to_record
from nflkit.utils.validation import get_first_line

SETTINGS_KEY = "holdout"


@dataclass(frozen=True)
class HoldoutSettings:
    """What a hold-out certificate depends on, besides the model and the data.

    Attributes:
        selection: Arguments with which the data is read.
        holdout_fraction: Fraction of the data that is held out, or None if the model was trained elsewhere.
        delta: Probability that any bound fails.
        assume_independent: Whether the independence checks are skipped.
        has_separate_test: Whether test data was given by its own path.
        delta_fraction: Fraction of `delta` for the hold-out.
        candidates: Number of models that were compared on the held-out data.
        learner: Description of the model.
        column_importances: Relative effect of each table column on the model, in descending order.
        assumptions: Assumptions that the model adds.
        checks: Checks against the model's training data, which a verifier cannot repeat.
    """

    selection: Annotated[dict[str, Any], Key("selection")]
    holdout_fraction: Annotated[float | None, Key("holdout_fraction")]
    delta: Annotated[float, Key("delta")]
    assume_independent: Annotated[bool, Key("assume_independent")]
    has_separate_test: Annotated[bool, Key("separate_test")]
    delta_fraction: Annotated[float, Key("delta_fraction")] = 1.0
    candidates: Annotated[int, Key("candidates")] = 1
    learner: Annotated[str, Key("learner")] = "a stored model"
    column_importances: Annotated[dict[str, float], Key("column_importances")] = field(default_factory=dict)
    assumptions: Annotated[list[str], Key("assumptions")] = field(default_factory=list)
    checks: Annotated[list[Check], Key("checks")] = field(default_factory=list)

    def create_config(self, data_checks: list[Check], model_file: Path) -> HoldoutConfig:
        return HoldoutConfig(
            delta=self.delta,
            candidates=self.candidates,
            checks=[*data_checks, *self.checks],
            assumptions=self.assumptions,
            columns=list(self.column_importances),
            column_importances=list(self.column_importances.values()),
            file_digests={MODEL_FILE: compute_file_digest(model_file)},
            delta_fraction=self.delta_fraction,
            assume_independent=self.assume_independent,
            learner=self.learner,
            has_declared_groups=self.selection.get("group") is not None,
        )


def compute_file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_model(directory: Path, model: nn.Module, card: ModelCard, settings: HoldoutSettings) -> Path:
    """Write a model file that `nflkit.load` reads, with `settings` in its metadata, and return its path."""
    metadata = {"version": VERSION, **card.to_model_metadata(), SETTINGS_KEY: to_record(settings)}
    directory.mkdir(parents=True, exist_ok=True)
    write_tensors(model.state_dict(), directory / MODEL_FILE, {"nflkit": json.dumps(metadata)})
    return directory / MODEL_FILE


def read_settings(model_file: Path) -> HoldoutSettings:
    try:
        with safe_open(model_file, "pt") as reader:
            return from_record(HoldoutSettings, json.loads(reader.metadata()["nflkit"])[SETTINGS_KEY])
    except (KeyError, TypeError) as error:
        raise StorageError(
            f"{model_file} has no valid hold-out settings ({get_first_line(error)})."
        ) from error

"""Serialization of a trained model to one file with its weights and constructor arguments.

The file is in the safetensors format. Its header has the model's card as JSON: the spec,
`{class_path, init_args}`, that constructs the model, and what is needed to prepare its inputs. `load`
instantiates the spec and then loads the weights, so nothing is unpickled.

A run directory has one subdirectory per stage, which is one `Trainer.fit`. A prior is the initial model from
which a generalization certificate was computed, and is stored with a card too.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from safetensors.torch import save as serialize
from torch import Tensor, nn

from nflkit.config import instantiation
from nflkit.exceptions import InputError, StorageError
from nflkit.protocols import DeferredModel, SplitProvenance, StandaloneModel
from nflkit.utils.io import read_versioned, write_atomically
from nflkit.utils.results import REFUSAL_FILE, find_selected_run, read_finished_stages
from nflkit.utils.validation import get_first_line, suggest_choice

MODEL_FILE = "model.safetensors"
VERSION = 1
MAX_ERROR_LENGTH = 400
_PROVENANCE_KEYS = {"source", "test_fraction", "train_size", "train_part", "held_out"}


@dataclass(frozen=True)
class ModelCard:
    """The constructor spec of a model, and the metadata that its training data provided.

    A model file and a certificate's prior each store a subset of the fields. Except for `spec` and `classes`,
    they come from the `DatasetInfo` fields of the same names.

    Attributes:
        spec: The class and the arguments of the model.
        classes: The name of each output.
        image_format: The shape and resizing of decoded images.
        provenance: How the training data was split, by which later stages detect data leakage.
        table_encoding: How a table's columns are converted to inputs.
        text_layout: Which columns of a table are the texts and the target.
        selection: The DataModule arguments that select the same training examples again.
        has_separate_test: Whether the test set was given as a separate path.
    """

    spec: instantiation.Spec
    classes: list[str] | None = None
    image_format: dict[str, Any] | None = None
    provenance: SplitProvenance | None = None
    table_encoding: dict[str, Any] | None = None
    text_layout: dict[str, Any] | None = None
    selection: dict[str, Any] | None = None
    has_separate_test: bool = False

    @classmethod
    def from_dict(cls, record: object) -> Self:
        """Parse the metadata of a model file or of a prior. Missing keys get their defaults."""
        if not isinstance(record, Mapping):
            return cls({})
        # Version 0.1.0 stored any DataModule's `split` attribute, which need not be a provenance record.
        split = record.get("split")
        provenance = None
        if isinstance(split, Mapping) and split.keys() >= _PROVENANCE_KEYS:
            provenance = SplitProvenance.from_dict(split)
        return cls(
            spec=record.get("spec", {}),
            classes=record.get("classes"),
            image_format=record.get("image_format"),
            provenance=provenance,
            table_encoding=record.get("table"),
            text_layout=record.get("text"),
            selection=record.get("selection"),
            has_separate_test=bool(record.get("separate_test")),
        )

    def to_model_metadata(self) -> dict[str, Any]:
        return {
            "spec": self.spec,
            "classes": self.classes,
            "image_format": self.image_format,
            "split": self.provenance.to_dict() if self.provenance else None,
            "table": self.table_encoding,
            "text": self.text_layout,
        }

    def to_prior_metadata(self) -> dict[str, Any]:
        return {
            "spec": self.spec,
            "classes": self.classes,
            "image_format": self.image_format,
            "table": self.table_encoding,
            "selection": self.selection,
            "separate_test": self.has_separate_test,
        }

    def make_standalone(self, model: nn.Module) -> Self:
        """Return a copy in which `model.standalone_args()` replace references to downloads and files."""
        arguments = model.standalone_args() if isinstance(model, StandaloneModel) else {}
        return replace(self, spec=instantiation.merge_configs(self.spec, {"init_args": arguments}))


def save_model(model: nn.Module, card: ModelCard, directory: Path) -> None:
    """Write `model` and `card` to `MODEL_FILE` in `directory`."""
    metadata = {"version": VERSION} | card.make_standalone(model).to_model_metadata()
    write_tensors(model.state_dict(), directory / MODEL_FILE, {"nflkit": json.dumps(metadata)})


def write_tensors(state: Mapping[str, Any], file: Path, metadata: dict[str, str] | None = None) -> None:
    # safetensors rejects channels-last and tied tensors.
    tensors = {
        key: value.cpu().contiguous().clone() for key, value in state.items() if isinstance(value, Tensor)
    }
    with write_atomically(file) as path:
        path.write_bytes(serialize(tensors, metadata))


def find_model(path: str | Path, stage: str | None = None) -> Path:
    """Return the model file of a stage or run directory. `stage` defaults to the last finished stage."""
    path = find_selected_run(Path(path).expanduser())
    finished_stages = list(read_finished_stages(path))
    if finished_stages:
        if stage is not None and stage not in finished_stages:
            raise StorageError(
                f"{path} has no finished stage {stage!r}.{suggest_choice(stage, finished_stages)}"
            )
        path /= stage or finished_stages[-1]
    elif stage is not None:
        path /= stage
    else:  # a stage whose certificate was refused has a model, but has not finished
        path = next((file.parent for file in path.glob(f"*/{REFUSAL_FILE}")), path)
    file = path if path.is_file() else path / MODEL_FILE
    if not file.is_file():
        raise StorageError(f"{path} has no finished model. Pass the output directory of `nflkit fit`.")
    return file


def read_card(file: Path) -> ModelCard:
    try:
        with safe_open(file, "pt") as reader:
            text = (reader.metadata() or {}).get("nflkit", "")
    except SafetensorError as error:
        raise StorageError(f"{file} is damaged, or is not a model file ({get_first_line(error)}).") from error
    return ModelCard.from_dict(read_versioned(text, file, VERSION))


def load(path: str | Path, stage: str | None = None) -> nn.Module:
    """Load the trained model of a run or of one of its stages.

    Args:
        path: Path of a run directory, a stage directory or a model file. A sweep directory resolves to its
            selected run.
        stage: Name of a finished stage of the run. Defaults to the last finished stage.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        StorageError: If `path` has no finished model for `stage`, the file is corrupt, or the model cannot be
            rebuilt from it.

    Examples:
        >>> from pathlib import Path
        >>> import nflkit
        >>> _ = Path("table.yaml").write_text('''
        ... model: {class_path: nflkit.Classifier, init_args: {network: thresholds}}
        ... data: {class_path: nflkit.TableData}
        ... trainer: {max_epochs: 1, accelerator: cpu, logger: false, enable_progress_bar: false}
        ... ''')
        >>> _ = nflkit.fit("table.yaml", "table_run")
        >>> model = nflkit.load("table_run")
        >>> type(model).__name__, model.training
        ('Classifier', False)
    """
    file = find_model(path, stage)
    spec = read_card(file).spec
    try:
        instantiation.check_spec(spec, nn.Module)
        model = instantiation.instantiate_spec(spec)
        if isinstance(model, DeferredModel):
            model.configure_model()
        model.load_state_dict(load_file(file))
    except (InputError, RuntimeError) as error:
        single_line = " ".join(str(error).split())
        raise StorageError(f"{file} cannot be loaded: {single_line[:MAX_ERROR_LENGTH]}") from error
    return model.eval()

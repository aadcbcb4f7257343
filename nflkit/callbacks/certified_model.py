"""The model file that `PACBayesBound` writes beside a certificate, for `nflkit.load`."""

import json
from dataclasses import replace
from typing import Any

from nflkit.models.serialization import ModelCard
from nflkit.protocols import get_dataset_info, get_model_arguments
from nflkit.utils.io import to_record


def create_model_card(module: Any, datamodule: Any) -> ModelCard:
    """Describe `module` by its class and saved hyperparameters, and add the format of nflkit's own data."""
    card = ModelCard(_create_spec(module))
    info = get_dataset_info(datamodule)
    if info.selection is None:
        return card
    classes = get_model_arguments(datamodule).get("classes")
    return replace(
        card,
        classes=None if classes is None else list(classes),
        image_format=to_record(info.image_format) if info.image_format else None,
        provenance=info.provenance,
        table_encoding=info.table_encoding,
        text_layout=info.text_layout,
        selection=info.selection,
        has_separate_test=info.has_separate_test,
    )


def create_prior_metadata(card: ModelCard, module: Any) -> dict[str, Any]:
    """Return everything in the model file that determines predictions, for `verify` to compare with."""
    metadata = card.make_standalone(module).to_prior_metadata()
    if card.text_layout is not None:
        metadata["text"] = card.text_layout
    return metadata


def _create_spec(module: Any) -> dict[str, Any]:
    module_class = type(module)
    class_path = f"{module_class.__module__}.{module_class.__qualname__}"
    arguments = dict(module.hparams_initial)
    unserializable_names = [name for name, value in arguments.items() if not _is_serializable(value)]
    if unserializable_names:  # `load` rejects this key, since default arguments would build another model
        return {"class_path": class_path, "unserializable_args": unserializable_names}
    return {"class_path": class_path, "init_args": json.loads(json.dumps(arguments))}


def _is_serializable(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True

"""Validation of all stages before any training, by building each with untrained weights.

A stage is one `Trainer.fit` of a recipe. It may load the model that an earlier stage saved, through a path
that starts with `${run}`. So the stages are built in order in a temporary run directory, and an untrained
model is saved there for each stage that another refers to.
"""

import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from types import SimpleNamespace
from typing import Any

import torch
from filelock import FileLock
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from nflkit.config.recipe import Recipe
from nflkit.exceptions import DataUnavailableError, SettingError
from nflkit.models import serialization
from nflkit.protocols import (
    SetupChecker,
    SpacesProvider,
    get_dataset_info,
    get_fingerprint,
    get_model_arguments,
)
from nflkit.runs.certificate_setup import check_prior, find_bound_callbacks
from nflkit.runs.final_metrics import has_fold
from nflkit.runs.stage import RUN_PLACEHOLDER, Stage, create_example_batch
from nflkit.tasks.classification import check_fold_leakage
from nflkit.tasks.classifier import Classifier
from nflkit.tasks.mixture import LogitMixture
from nflkit.utils.validation import get_first_line, require

log = logging.getLogger(__name__)

# Supplies the data-dependent model arguments when the real data cannot be downloaded.
PLACEHOLDER_DATA: Any = SimpleNamespace(num_classes=10, input_shape=(3, 224, 224), classes=list("0123456789"))


@dataclass(frozen=True)
class RunPlan:
    """The result of validating a recipe.

    Attributes:
        stages: The stages, in execution order.
        data: The prepared DataModules by stage name, except those that read from the run directory.
        on_gpu: Whether the last stage trains on a CUDA device.
    """

    stages: list[Stage]
    data: dict[str, LightningDataModule]
    on_gpu: bool


def validate_recipe(
    recipe: Recipe, offline: bool = False, data_cache: dict | None = None, trial_count: int = 1
) -> RunPlan:
    """Build every stage of `recipe` without training, and return the plan for running them.

    Args:
        recipe: The recipe to validate.
        offline: Whether to disable downloads, and skip the checks that need unavailable data or models.
        data_cache: DataModules by their JSON config, shared between a sweep's trials. New ones are added.
        trial_count: The number of trials in the sweep that `recipe` belongs to, at least 1.

    Raises:
        InputError: For the first error found in `recipe`.
    """
    stages = [Stage(name, config, trial_count) for name, config in recipe.resolve_stages().items()]
    for index, stage in enumerate(stages):
        with recipe.add_config_source_to_errors(stage.name):
            stage.check_config([earlier.name for earlier in stages[:index]])

    world_sizes = set()
    with TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory)
        builder = _StageBuilder(
            run_directory=run_directory,
            offline=offline,
            referenced_paths={reference for stage in stages for reference in stage.references},
            data_cache={} if data_cache is None else data_cache,
        )
        for stage in stages:
            with recipe.add_config_source_to_errors(stage.name), _suppress_unavailable_data(offline):
                trainer = stage.build_trainer(run_directory)
                world_sizes.add(trainer.world_size)
                require(
                    len(world_sizes) == 1,
                    "trainer.devices",
                    f"all stages must use equally many devices, got {sorted(world_sizes)}.",
                )
                builder.build_stage(stage, trainer)
    _check_folds(recipe, stages, builder.prepared_data)
    return RunPlan(stages, builder.prepared_data, on_gpu=trainer.strategy.root_device.type == "cuda")


@dataclass
class _StageBuilder:
    """Builds and checks the data and the model of each stage, in execution order.

    Attributes:
        run_directory: The temporary directory that stands in for `${run}`.
        offline: Whether downloads are disabled.
        referenced_paths: The paths under `run_directory` that any stage's model loads.
        data_cache: DataModules by their JSON config, or None if unavailable. `build_stage` adds to it.
        prepared_data: The available DataModules by stage name. `build_stage` adds to it.
    """

    run_directory: Path
    offline: bool
    referenced_paths: set[str]
    data_cache: dict
    prepared_data: dict[str, LightningDataModule] = field(default_factory=dict)

    @property
    def _forced_arguments(self) -> dict[str, Any]:
        return {"download": False, "pretrained": False} if self.offline else {}

    def build_stage(self, stage: Stage, trainer: Trainer) -> None:
        """Build as much of `stage` as is possible before any stage has trained."""
        data_key = json.dumps(stage.config["data"], sort_keys=True)
        if RUN_PLACEHOLDER in data_key:  # an earlier stage has yet to write this data
            return
        if data_key not in self.data_cache:
            unprepared_data = stage.build_data(self.run_directory, self._forced_arguments)
            self.data_cache[data_key] = _prepare_data(unprepared_data, self.offline)

        data = self.data_cache[data_key]
        if data is None:
            if not stage.references:
                _build_model_without_data(stage, self.run_directory, self._forced_arguments)
            return
        self.prepared_data[stage.name] = data
        if all((self.run_directory / reference).exists() for reference in stage.references):
            self._build_model(stage, data, trainer)

    def _build_model(self, stage: Stage, data: LightningDataModule, trainer: Trainer) -> None:
        """Build and check the model, and save it if a later stage loads it."""
        model, card = stage.build_model(data, self.run_directory, self._forced_arguments)
        _check_model(model, data, trainer)
        _check_provenance(card, trainer)
        if stage.name in self.referenced_paths:
            stage_directory = self.run_directory / stage.name
            stage_directory.mkdir(exist_ok=True)
            serialization.save_model(model, card, stage_directory)


def _build_model_without_data(stage: Stage, run_directory: Path, forced_arguments: dict[str, Any]) -> None:
    """Check the model's arguments by building it for placeholder data."""
    unprepared_data = stage.build_data(run_directory, forced_arguments)
    placeholder = unprepared_data if isinstance(unprepared_data, SpacesProvider) else PLACEHOLDER_DATA
    stage.build_model(placeholder, run_directory, forced_arguments)


def _check_provenance(card: serialization.ModelCard, trainer: Trainer) -> None:
    """Check the data that the initial weights were trained on against the fold and each bound's prior.

    The fold is the part of the data that cross-validation holds out. A prior is the initial model of a
    PAC-Bayes bound, which must not have seen the examples that the bound is evaluated on.
    """
    if split := card.provenance:
        check_fold_leakage(split.inherited, split, "model.init_args.weights")
    for bound in find_bound_callbacks(trainer):
        check_prior(bound, card)


def _check_folds(recipe: Recipe, stages: list[Stage], data: dict[str, LightningDataModule]) -> None:
    """Require the same data in all stages if the last has a fold, since it may build on earlier stages."""
    last_data = data.get(stages[-1].name)
    if not has_fold(last_data):
        return
    for stage in stages:
        with recipe.add_config_source_to_errors(stage.name):
            is_same = data.get(stage.name) is last_data
            require(
                is_same,
                "data",
                "must be the same in every stage, so that none trains on the fold, but differs between "
                f"{stage.name!r} and {stages[-1].name!r}.",
            )


@contextmanager
def _suppress_unavailable_data(offline: bool) -> Iterator[None]:
    try:
        yield
    except DataUnavailableError as error:
        if not offline:
            raise
        log.info("%s What needs it was not checked.", error)


def _prepare_data(data: LightningDataModule, offline: bool) -> LightningDataModule | None:
    """Download and load `data`. Return None if `offline` is true and the data is not on disk."""
    with _suppress_unavailable_data(offline):
        # Lightning calls `prepare_data` once per node. Here every process and worker does, so use a lock.
        lock_name = f"nflkit-{type(data).__name__}-{zlib.crc32(os.fsencode(Path.cwd()))}.lock"
        with FileLock(Path(gettempdir(), lock_name), mode=0o666):
            data.prepare_data()
        get_fingerprint(data)  # loads the in-memory data
        return data
    return None


def _check_model(model: LightningModule, data: LightningDataModule, trainer: Trainer) -> None:
    """Call the model's `check_setup`, if it has one, and run a classifier on an example batch."""
    if isinstance(model, SetupChecker):
        model.check_setup(data, trainer)
    inputs = create_example_batch(data, min(2, get_dataset_info(data).batch_size or 2))
    if inputs is None or not isinstance(model, Classifier | LogitMixture):
        return
    try:
        with torch.no_grad():
            logits = model(inputs)
    except (AssertionError, RuntimeError, ValueError) as error:
        input_size = "×".join(map(str, inputs.shape[1:]))
        raise SettingError(
            "model",
            f"fails on inputs of {input_size} ({get_first_line(error)}). "
            "Is image_size or batch_size too small?",
        ) from error
    class_count = get_model_arguments(data).get("num_classes", 1)
    shape = tuple(logits.shape)
    require(
        len(shape) == 2 and shape[1] >= class_count,
        "model",
        f"expected logits of shape ({len(inputs)}, {class_count}) for {class_count} classes, got {shape}.",
    )

"""Validation, construction and training of one stage.

A recipe is a sequence of stages. A stage is one `Trainer.fit`, with its own model, data, callbacks and
subdirectory of the run directory. In its config, `${run}` stands for the run directory, so that
`${run}/pretrain` names the output of an earlier stage.

A spec is a `{class_path, init_args}` mapping. A card (`ModelCard`) is the spec of a model and the metadata of
its training data, which are saved with the weights. A bound is a callback that certifies the error rate.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from nflkit import _compat
from nflkit.callbacks.base import is_sharded
from nflkit.callbacks.step_compiler import StepCompiler
from nflkit.certification.serialization import copy_certificate
from nflkit.config import instantiation
from nflkit.config.recipe import Config
from nflkit.config.recipe_files import format_yaml, read_document
from nflkit.exceptions import SettingError
from nflkit.models import serialization
from nflkit.protocols import ExportableModel, ModelArguments, get_dataset_info, get_model_arguments
from nflkit.runs import certificate_setup
from nflkit.runs.callbacks import AtomicCheckpoint, DivergenceDetector, ThroughputLogger, TrainingTimer
from nflkit.runs.directory import flatten_config
from nflkit.runs.final_metrics import collect_final_metrics, compute_fold_metrics
from nflkit.runs.precision import select_precision
from nflkit.utils.io import to_record, write_atomically
from nflkit.utils.logging import is_main_process
from nflkit.utils.results import CONFIG_FILE
from nflkit.utils.validation import convert_lightning_errors, require, suggest_choice

log = logging.getLogger(__name__)

RUN_PLACEHOLDER = "${run}"
# The arguments that are inferred from the data for a model whose constructor accepts them.
DATA_ATTRIBUTES = (*ModelArguments.__annotations__, "metrics")
DEFAULT_BENCHMARK_BATCH_SIZE = 32
TRAINER_DEFAULTS = {"log_every_n_steps": 10, "num_sanity_val_steps": 0, "enable_model_summary": False}


@dataclass(frozen=True)
class StageResult:
    """A stage's final `metrics`, and its `training_seconds` if they are known."""

    metrics: dict[str, float]
    training_seconds: float | None


class Stage:
    """One stage of a recipe.

    The caller passes in the DataModule, so that stages with the same data load it once. A certificate's bound
    accounts for selection among the sweep's `trial_count` trials.

    Callers use `check_config` first. `run` then calls `build_model` and `build_trainer`, fits, evaluates and
    saves. The `build_*` methods return new objects and do not modify the stage, so validation can call them
    too.

    Attributes:
        name: Name of the stage and of its subdirectory.
        config: The merged settings, with `${run}` not yet substituted.
        trial_count: Number of trials in the sweep, or 1 outside a sweep.
    """

    def __init__(self, name: str, config: Config, trial_count: int = 1) -> None:
        self.name = name
        self.trial_count = trial_count
        self.config: Config = {"seed_everything": 0} | config | {"trainer": config.get("trainer") or {}}

    @property
    def references(self) -> list[str]:
        """The paths in the model's config that are under the run directory, relative to it."""
        return re.findall(rf'{re.escape(RUN_PLACEHOLDER)}/([^"]*?)/?"', json.dumps(self.config["model"]))

    def check_config(self, earlier_stages: list[str]) -> None:
        """Validate the config's keys, types and stage references without instantiating anything."""
        config = self.config
        seed = config["seed_everything"]
        require(
            type(seed) is int and 0 <= seed < 2**32,
            "seed_everything",
            f"expected an integer in [0, 2**32), got {seed!r}.",
        )
        require(
            isinstance(config["callbacks"], dict),
            "callbacks",
            f"expected a mapping from names to callbacks, got {config['callbacks']!r}.",
        )
        require(
            isinstance(config["trainer"], dict),
            "trainer",
            f"expected a mapping of Trainer arguments, got {config['trainer']!r}.",
        )
        self._check_components()
        self._check_references(earlier_stages)

    def _check_components(self) -> None:
        """Validate the specs of the model, the data and the callbacks, and the Trainer's arguments."""
        components: list[tuple[str, Any, type]] = [
            ("model", self.config.get("model"), LightningModule),
            ("data", self.config.get("data"), LightningDataModule),
        ]
        for name, spec in self.config["callbacks"].items():
            components.append((f"callbacks.{name}", spec, Callback))
        for key, spec, base in components:
            if not isinstance(spec, dict):
                raise SettingError(key, f"expected a class_path and its init_args, got {spec!r}.")
            with instantiation.prefix_setting_errors(key):
                instantiation.check_spec(spec, base, DATA_ATTRIBUTES if key == "model" else ())
        with instantiation.prefix_setting_errors("trainer"):
            instantiation.check_arguments(Trainer, self._get_trainer_arguments("32-true"))

    def _check_references(self, earlier_stages: list[str]) -> None:
        """Check that each `${run}/NAME` path names this stage or one of `earlier_stages`."""
        for key, value in flatten_config(self.config).items():
            if isinstance(value, str) and value.startswith(f"{RUN_PLACEHOLDER}/"):
                source_stage = value.split("/")[1]
                require(
                    source_stage in (*earlier_stages, self.name),
                    key,
                    f"no stage {source_stage!r} runs before this one."
                    f"{suggest_choice(source_stage, earlier_stages)}",
                )

    def resolve_section(self, section: str, run_directory: Path) -> Any:
        """Return a copy of `config[section]` with `${run}` replaced by `run_directory`."""
        return _substitute_run_directory(self.config[section], run_directory)

    def build_data(
        self, run_directory: Path, forced_arguments: Mapping[str, Any] = {}
    ) -> LightningDataModule:
        """Instantiate the DataModule. `forced_arguments` override the config where the class accepts them."""
        with instantiation.prefix_setting_errors("data"):
            return instantiation.instantiate_spec(
                _apply_forced_arguments(self.resolve_section("data", run_directory), forced_arguments)
            )

    def build_model(
        self, data: LightningDataModule, run_directory: Path, forced_arguments: Mapping[str, Any] = {}
    ) -> tuple[LightningModule, serialization.ModelCard]:
        """Instantiate the model, and return it with its card.

        Args:
            data: Source of the `DATA_ATTRIBUTES` that the config does not set, such as `num_classes`.
            run_directory: The value of `${run}`.
            forced_arguments: Arguments that override the config, if the model's class accepts them.
        """
        info = get_dataset_info(data)
        metrics = {} if info.metrics is None else {"metrics": info.metrics}
        # The spec is stored as JSON, so build the model from values of JSON types too.
        data_attributes = json.loads(json.dumps({**get_model_arguments(data), **metrics}))
        spec = self.resolve_section("model", run_directory)
        spec = instantiation.add_default_arguments(spec, data_attributes)
        spec = _apply_forced_arguments(spec, forced_arguments)
        with instantiation.prefix_setting_errors("model"):
            model = instantiation.instantiate_spec(spec)
        card = serialization.ModelCard(
            spec,
            data_attributes.get("classes"),
            image_format=to_record(info.image_format) if info.image_format else None,
            provenance=info.provenance,
            table_encoding=info.table_encoding,
            text_layout=info.text_layout,
            selection=info.selection,
            has_separate_test=info.has_separate_test,
        )
        return model, certificate_setup.add_weight_provenance(card)

    def _get_trainer_arguments(self, automatic_precision: str) -> Config:
        arguments = TRAINER_DEFAULTS | self.config["trainer"]
        if arguments.get("precision") == "auto":
            arguments["precision"] = automatic_precision
        return arguments

    def build_trainer(self, run_directory: Path, automatic_precision: str = "32-true") -> Trainer:
        """Create the Trainer, with the built-in callbacks and logger in addition to the configured ones.

        `automatic_precision` replaces the setting `precision: auto`.
        """
        stage_directory = run_directory / self.name
        callbacks: list[Callback] = [TrainingTimer(), ThroughputLogger(), DivergenceDetector()]
        for name, spec in self.resolve_section("callbacks", run_directory).items():
            with instantiation.prefix_setting_errors(f"callbacks.{name}"):
                callbacks.append(instantiation.instantiate_spec(spec))
        callbacks.append(StepCompiler(self.config.get("compile", "auto")))
        with instantiation.prefix_setting_errors("trainer"):
            arguments = instantiation.build_arguments(
                Trainer,
                _substitute_run_directory(self._get_trainer_arguments(automatic_precision), run_directory),
            )
        if arguments.get("enable_checkpointing") is not False:
            callbacks.append(AtomicCheckpoint(stage_directory))
        arguments["callbacks"] = callbacks + _to_list(arguments.get("callbacks"))
        if arguments.get("logger") is not False:
            tensorboard_logger = TensorBoardLogger(
                stage_directory, name="", version="", default_hp_metric=False
            )
            arguments["logger"] = [tensorboard_logger, *_to_list(arguments.get("logger"))]
        arguments.setdefault("default_root_dir", stage_directory)
        with convert_lightning_errors("trainer"):
            trainer = Trainer(**arguments)
        _check_strategy(trainer)
        return trainer

    def run(self, data: LightningDataModule, run_directory: Path) -> StageResult:
        """Train or resume from the checkpoint, then evaluate and save the model."""
        stage_directory = run_directory / self.name
        seed_everything(self.config["seed_everything"], workers=True, verbose=False)
        model, card = self.build_model(data, run_directory)
        precision = self._resolve_auto_precision(model, data, run_directory)
        trainer = self.build_trainer(run_directory, precision)
        if trainer.is_global_zero:
            self._record_config(trainer, card, stage_directory)
        for bound in certificate_setup.find_bound_callbacks(trainer):
            bound.config = replace(bound.config, candidates=self.trial_count)
            certificate_setup.configure_bound(bound, model, card, stage_directory)

        training_seconds = _train_model(trainer, model, data, stage_directory)
        _broadcast_buffers(trainer, model)
        metrics = collect_final_metrics(trainer, model, data) | compute_fold_metrics(trainer, model, data)

        if trainer.is_global_zero:
            _save_outputs(trainer, model, card, stage_directory)
        trainer.strategy.barrier()
        return StageResult(metrics, training_seconds)

    def _record_config(self, trainer: Trainer, card: serialization.ModelCard, stage_directory: Path) -> None:
        """Write the resolved config and log it as hyperparameters, unless the stage is resuming."""
        config_file = stage_directory / CONFIG_FILE
        if config_file.is_file():
            return
        config = self.config | {"model": card.spec, "trainer": self._get_trainer_arguments(trainer.precision)}
        stage_directory.mkdir(exist_ok=True)
        with write_atomically(config_file) as path:
            path.write_text(format_yaml(config), encoding="utf-8")
        _log_hyperparameters(trainer, config)

    def _resolve_auto_precision(
        self, model: LightningModule, data: LightningDataModule, run_directory: Path
    ) -> str:
        """Resolve `precision: auto` to the recorded precision if resuming, or else by a benchmark."""
        if self.config["trainer"].get("precision") != "auto":
            return "32-true"
        if (config_file := run_directory / self.name / CONFIG_FILE).is_file():
            return read_document(config_file)["trainer"]["precision"]
        trainer = self.build_trainer(run_directory)
        batch_size = get_dataset_info(data).batch_size or DEFAULT_BENCHMARK_BATCH_SIZE
        # Skip the benchmark with several processes, which could select different precisions.
        inputs = create_example_batch(data, batch_size) if trainer.world_size == 1 else None
        return select_precision(model, inputs, trainer.strategy.root_device)


def _train_model(
    trainer: Trainer, model: LightningModule, data: LightningDataModule, stage_directory: Path
) -> float | None:
    """Train or resume from the stage's checkpoint, and return the training time in seconds, if known."""
    if checkpoint := AtomicCheckpoint(stage_directory).find_checkpoint():
        log.info("Resuming from %s", checkpoint)
    with convert_lightning_errors("trainer"):
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint, weights_only=False)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    timer = next(callback for callback in callbacks if isinstance(callback, TrainingTimer))
    return timer.get_elapsed_seconds()


def _broadcast_buffers(trainer: Trainer, model: LightningModule) -> None:
    """Give every rank the buffers of rank 0, which are saved. BatchNorm statistics differ between ranks."""
    if trainer.world_size > 1:
        for buffer in model.buffers():
            buffer.data.copy_(trainer.strategy.broadcast(buffer.cpu()))


def _save_outputs(
    trainer: Trainer, model: LightningModule, card: serialization.ModelCard, stage_directory: Path
) -> None:
    """Save the model in `stage_directory`, and copy any certificate to the run directory above it."""
    serialization.save_model(model, card, stage_directory)
    if isinstance(model, ExportableModel) and model.exports_with_run:
        model.export(stage_directory)
    for bound in certificate_setup.find_bound_callbacks(trainer):
        copy_certificate(Path(bound.dirpath or stage_directory), stage_directory.parent)


def _check_strategy(trainer: Trainer) -> None:
    """Reject a strategy or device count with which the stages cannot run in the same processes."""
    strategy_name = type(trainer.strategy).__name__
    require(
        not is_sharded(trainer),
        "trainer.strategy",
        f"must not shard the model, because a recipe stores whole weights from one process, got "
        f"{strategy_name}. Use DDP, or your own script.",
    )
    require(
        not _compat.spawns_processes(trainer.strategy),
        "trainer.strategy",
        f"must not spawn or fork, because a stage's processes continue after Trainer.fit, got a "
        f"{strategy_name} that does. Use ddp.",
    )
    require(
        trainer.world_size > 1 or is_main_process(),
        "trainer.devices",
        "must match the number of launched processes, got 1 device for several processes. "
        "Set it and trainer.num_nodes to match.",
    )


def _substitute_run_directory(settings: Any, run_directory: Path) -> Any:
    """Return a copy of `settings` with `${run}` replaced in every nested string."""
    escaped_directory = json.dumps(str(run_directory))[1:-1]  # without the enclosing quotes
    serialized = json.dumps(settings).replace(RUN_PLACEHOLDER, escaped_directory)
    return json.loads(serialized)


def create_example_batch(data: LightningDataModule, batch_size: int) -> torch.Tensor | None:
    """Return constant inputs of shape `(batch_size, *input_shape)`, or None if `data` declares no shape."""
    if (input_shape := get_model_arguments(data).get("input_shape")) is None:
        return None
    return torch.full((batch_size, *input_shape), 0.5).to(get_dataset_info(data).input_dtype)


def _apply_forced_arguments(
    spec: instantiation.Spec, forced_arguments: Mapping[str, Any]
) -> instantiation.Spec:
    """Return `spec` with those of `forced_arguments` that its class accepts."""
    accepted_names = instantiation.get_argument_names(instantiation.import_class(spec["class_path"]))
    return instantiation.merge_configs(
        spec,
        {"init_args": {name: value for name, value in forced_arguments.items() if name in accepted_names}},
    )


def _to_list(value: Any) -> list:
    """Convert a Trainer's `logger` or `callbacks` argument to a list. A bool or None gives an empty list."""
    if isinstance(value, bool | None):
        return []
    return value if isinstance(value, list) else [value]


def _log_hyperparameters(trainer: Trainer, config: Config) -> None:
    """Log `config` under short dotted names, without the arguments that the data or the defaults supply."""
    settings = {}
    for key, value in flatten_config(config).items():
        _, _, argument_name = key.rpartition(".")
        if argument_name in DATA_ATTRIBUTES or argument_name in TRAINER_DEFAULTS:
            continue
        name = key.replace(".init_args", "").removesuffix(".class_path")
        settings[name] = value if isinstance(value, int | float) else str(value)
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            # Omit the experiment summary, so that TensorBoard infers the columns from all stages.
            _, session, _ = hparams(settings, {})
            logger.experiment.file_writer.add_summary(session)
        else:
            logger.log_hyperparams(settings)

"""Reading finished stages from run directories, and grouping those that differ only in seed or fold.

A stage is one `Trainer.fit` of a run, and a trial is one run of a sweep. A repetition is a seed and a
cross-validation fold, and a variant is a group of stages that differ only in their repetition. A fingerprint
is a hash of the data that a stage was trained on.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nflkit.utils.metric_formatting import format_settings
from nflkit.utils.results import RUN_FILE, TRAINING_TIME_KEY, read_result, read_run_identity
from nflkit.utils.validation import format_list

Config = dict[str, Any]
REPETITION_KEYS = ("seed_everything", "fold")
MAX_NAMED_DIRECTORIES = 2


class Repetition(NamedTuple):
    """The settings by which the stages of two variants are paired."""

    seed: int
    fold: int


@dataclass(frozen=True)
class StageRecord:
    """One finished stage of a run or a trial.

    Attributes:
        directory: The run or sweep, as the caller gave it.
        settings: The trial's swept values, apart from its seed and fold. Empty outside a sweep.
        stage: The name of the stage.
        run_configs: The configuration and data fingerprint of every stage of the same run, by name.
        metrics: The final metrics.
        training_seconds: The training time, or None if the run did not record it.
    """

    directory: Path
    settings: Config
    stage: str
    run_configs: dict[str, Config]
    metrics: dict[str, float]
    training_seconds: float | None

    @property
    def config(self) -> Config:
        return self.run_configs[self.stage]

    @property
    def data_settings(self) -> Config:
        """The DataModule's `class_path` and arguments."""
        data = self.config["data"]
        return {"class_path": data.get("class_path")} | (data.get("init_args") or {})

    @property
    def repetition(self) -> Repetition:
        return Repetition(self.config.get("seed_everything", 0), self.data_settings.get("fold", 0))


@dataclass
class Variant:
    """The stages that share a configuration.

    Attributes:
        records: The first record of each repetition. `add_record` adds to it.
        sources: Every record that was passed to `add_record`. It includes those that repeat one of `records`
            within a sweep, as a stage does when no swept key applies to it.
    """

    records: dict[Repetition, StageRecord] = field(default_factory=dict)
    sources: list[StageRecord] = field(default_factory=list)

    def accepts_record(self, record: StageRecord) -> bool:
        """Return False if another directory has this repetition, since its code may have differed."""
        existing = self.records.get(record.repetition)
        return existing is None or existing.directory == record.directory

    def add_record(self, record: StageRecord) -> None:
        self.records.setdefault(record.repetition, record)
        self.sources.append(record)


def read_stage_records(directory: Path) -> tuple[list[StageRecord], list[str]]:
    """Read a run or a sweep.

    Returns:
        The finished stages, and a description of each stage or trial that failed or is unfinished.
    """
    records = []
    omissions = []
    for run_directory, trial in _list_runs(directory):
        status = "failed" if trial.get("state") == "failed" else "unfinished"
        if trial and not (run_directory / RUN_FILE).is_file():
            omissions.append(f"{run_directory} ({status})")
            continue
        configs = read_run_identity(run_directory)
        result = read_result(run_directory)
        settings = _drop_repetition_settings(trial.get("settings", {}))
        for stage in configs:
            metrics = result.get("stages", {}).get(stage)
            if metrics is None:
                omissions.append(f"{run_directory / stage} ({status})")
                continue
            seconds = result.get(TRAINING_TIME_KEY, {}).get(stage)
            records.append(StageRecord(directory, settings, stage, configs, metrics, seconds))
    return records, omissions


def _list_runs(directory: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each run's directory with its row in the sweep's summary, which is empty outside a sweep."""
    if ".sweep" not in read_run_identity(directory):
        yield directory, {}
        return
    # A sweep that was killed early has trial directories but no summary.
    unlisted_trials = [{"name": path.name} for path in sorted(directory.glob("trial-*"))]
    for trial in read_result(directory).get("trials", unlisted_trials):
        yield directory / Path(trial["name"]).name, trial


def _drop_repetition_settings(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if key.rpartition(".")[2] not in REPETITION_KEYS}


def group_variants(records: Sequence[StageRecord]) -> dict[str, Variant]:
    """Group `records` by configuration, and return the variants by name, in order of first appearance."""
    variants: list[Variant] = []
    variants_by_key: dict[str, list[Variant]] = defaultdict(list)
    for record in records:
        matches = variants_by_key[_compute_variant_key(record)]
        variant = next((match for match in matches if match.accepts_record(record)), None)
        if variant is None:
            variant = Variant()
            matches.append(variant)
            variants.append(variant)
        variant.add_record(record)

    show_directory = len({record.directory for record in records}) > 1
    show_stage = len({record.stage for record in records}) > 1
    named_variants: dict[str, Variant] = {}
    for number, variant in enumerate(variants, start=1):
        name = _format_variant_name(variant, show_directory=show_directory, show_stage=show_stage)
        if name in named_variants:
            name = f"{name} #{number}"
        named_variants[name] = variant
    return named_variants


def _compute_variant_key(record: StageRecord) -> str:
    """Serialize what determines a stage's results, apart from its seed and fold."""
    # `${run}` is the run directory, from which a stage loads the outputs of earlier stages.
    reads_other_stages = "${run}" in json.dumps(record.config)
    configs = deepcopy(record.run_configs if reads_other_stages else {record.stage: record.config})
    for config in configs.values():
        config.pop("seed_everything", None)
        if config["trainer"].get("devices") == 1:  # a sweep sets this in its trials
            del config["trainer"]["devices"]
        data_arguments = config["data"].get("init_args") or {}
        if data_arguments.pop("fold", None) is not None:
            config.pop("fingerprint", None)  # it depends on the fold
    return json.dumps([record.stage, configs], sort_keys=True)


def _format_variant_name(variant: Variant, show_directory: bool, show_stage: bool) -> str:
    """Name `variant` by its directories and its stage, if requested, and by its common swept values."""
    first = variant.sources[0]
    directories = list(dict.fromkeys(record.directory for record in variant.sources))
    shared_settings = {}
    for key, value in first.settings.items():
        if all(record.settings.get(key, value) == value for record in variant.sources):
            shared_settings[key] = value
    parts = []
    if show_directory:
        parts.append(format_list(directories, MAX_NAMED_DIRECTORIES))
    if show_stage:
        parts.append(first.stage)
    if shared_settings:
        parts.append(format_settings(shared_settings))
    return ": ".join(parts) or first.stage

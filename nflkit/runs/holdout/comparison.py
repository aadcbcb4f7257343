"""`nflkit certify` with a hold-out, and its comparison with the compression route.

The hold-out route trains several learners (model families) on part of the data, and bounds the error of the
best on the rest. The compression route trains on all of it, and pays for the bits that encode the weights.
The failure probability delta is divided between the routes in advance, so the lower bound can be reported.
The recipe is the YAML configuration, with the user's overrides in `flags`.
"""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.holdout.issuing import HoldoutConfig
from nflkit.certification.serialization import copy_certificate, read_certificate
from nflkit.config.recipe import Config, Recipe
from nflkit.data.image.datamodule import ImageData
from nflkit.data.tabular.datamodule import TableData
from nflkit.learners.candidate import choose_holdout_fraction
from nflkit.runs.directory import RunDirectory
from nflkit.runs.holdout.evaluation import collect_evidence
from nflkit.runs.holdout.examples import (
    CheckedExamples,
    LabeledExamples,
    check_examples,
    list_examples,
    split_examples,
)
from nflkit.runs.holdout.learning import fit_models, select_best_model
from nflkit.runs.holdout.results import STAGE_NAME, record_refusal, write_holdout_result
from nflkit.runs.holdout.storage import HoldoutSettings, write_model
from nflkit.runs.preflight import RunPlan, validate_recipe
from nflkit.runs.stage import Stage
from nflkit.runs.stages import compute_stage_identity, run_stages
from nflkit.utils.metric_formatting import format_bound
from nflkit.utils.progress import iterate_without_progress, show_progress
from nflkit.utils.results import NOTES_KEY, read_finished_stages, write_result
from nflkit.utils.validation import format_list

log = logging.getLogger(__name__)

COMPRESSION_DIRECTORY = "compression"
# The compression bound pays for this many candidates, so it has 1/32 of delta at a cost of 5 bits.
COMPRESSION_CANDIDATES = 32
MAX_COMPRESSED_EXAMPLES = 2_000
COMPRESSION_DEFAULTS = {"callbacks.compression.init_args.rounds": 8}
IMAGE_DEFAULTS = {"data.init_args.max_size": 224}


def run_holdout(recipe: Recipe, method: str, out: str | Path | None) -> Path:
    """Certify the best learner on a hold-out and, if `method` is "auto", compare it with compression.

    Args:
        recipe: A certification recipe with one stage, which gives the data and the settings of the bound.
        method: "auto" or "holdout".
        out: The run directory, or None for one under `runs/`.

    Returns:
        The run directory, whose certificate is the one with the lowest bound.
    """
    config, data = _build_data(recipe)
    examples, test_examples = list_examples(data)
    skip_reason = _find_reason_to_skip_compression(recipe, method, examples)
    compression_recipe = _add_compression_budget(recipe)
    plan = None if skip_reason else validate_recipe(compression_recipe, trial_count=COMPRESSION_CANDIDATES)
    identity = {STAGE_NAME: compute_stage_identity(config, data) | {"method": method}}
    directory = RunDirectory.select_directory(out, recipe.path.stem, identity)
    if read_finished_stages(directory.path):
        log.info("The run in %s finished earlier.", directory.path)
        return directory.path

    log.info("%s", _describe_data(data, examples))
    settings = _create_settings(config, data, has_compression=plan is not None)
    checked_examples = check_examples(examples, test_examples, settings.assume_independent)
    with directory.lock_run(), record_refusal(directory.path):
        certificate = _certify_learners(data, checked_examples, settings, config["trainer"], directory.path)
        if plan is None:
            write_holdout_result(directory.path, certificate, [f"Compression was not tried, {skip_reason}."])
        else:
            _compare_with_compression(compression_recipe, plan, certificate, directory.path)
    return directory.path


def _build_data(recipe: Recipe) -> tuple[Config, TableData | ImageData]:
    """Validate the recipe's stage, and return its config and its data at the learners' resolution."""
    if "max_size" in recipe.resolve_stages()[STAGE_NAME]["data"]["init_args"]:
        recipe = replace(recipe, flags=IMAGE_DEFAULTS | recipe.flags)
    stage = Stage(STAGE_NAME, recipe.resolve_stages()[STAGE_NAME])
    with recipe.add_config_source_to_errors(STAGE_NAME):
        stage.check_config(earlier_stages=[])
        data = stage.build_data(Path())
    assert isinstance(data, TableData | ImageData)
    return stage.config, data


def _describe_data(data: TableData | ImageData, examples: LabeledExamples) -> str:
    input_description = "×".join(map(str, data.input_shape))
    if isinstance(data, TableData):
        layout = data.encoding.layout
        input_description = f"the target is column {layout.names[layout.target]!r}"
    classes = f"{data.num_classes} classes ({format_list(data.classes, 3)})"
    return f"Data: {len(examples.indices):,} examples; {input_description}; {classes}"


def _find_reason_to_skip_compression(recipe: Recipe, method: str, examples: LabeledExamples) -> str | None:
    """Decide from the settings and the number of examples alone, so that delta is split in advance."""
    if method != "auto":
        return "as --method is holdout"
    if examples.times is not None:
        return "as --time evaluates only the latest rows"
    if len(examples.indices) > MAX_COMPRESSED_EXAMPLES and not _has_compression_override(recipe):
        return (
            f"as it is slow beyond {MAX_COMPRESSED_EXAMPLES:,} examples and its margin is wider than the "
            "hold-out's. --method compression runs it"
        )
    return None


def _has_compression_override(recipe: Recipe) -> bool:
    return any(key.startswith("callbacks.compression") for key in recipe.flags)


def _add_compression_budget(recipe: Recipe) -> Recipe:
    """Limit the rounds of the search, unless the user has configured it."""
    if _has_compression_override(recipe):
        return recipe
    return replace(recipe, flags=COMPRESSION_DEFAULTS | recipe.flags)


def _create_settings(config: Config, data: TableData | ImageData, has_compression: bool) -> HoldoutSettings:
    """Read the bound's settings from `config`. `_certify_learners` adds those that depend on the model."""
    bound_arguments = config["callbacks"]["bound"]["init_args"]
    bound_config = HoldoutConfig(bound_arguments.get("delta", HoldoutConfig.delta))  # validates delta
    info = data.get_dataset_info()
    return HoldoutSettings(
        selection=info.selection or {},
        holdout_fraction=None,
        delta=bound_config.delta,
        assume_independent=bound_arguments.get("assume_independent", False),
        has_separate_test=info.has_separate_test,
        delta_fraction=1 - 1 / COMPRESSION_CANDIDATES if has_compression else 1.0,
    )


def _certify_learners(
    data: TableData | ImageData,
    checked_examples: CheckedExamples,
    settings: HoldoutSettings,
    trainer_config: Config,
    directory: Path,
) -> HoldoutCertificate:
    """Fit the learners, store the best one in `directory`, and return its certificate."""
    examples = checked_examples.examples
    holdout_fraction = choose_holdout_fraction(int(examples.compute_unit_indices().max()) + 1)
    train_examples, held_out = split_examples(examples, holdout_fraction)
    log.info(
        "Training on %s examples, and holding out %s.",
        f"{len(train_examples.indices):,}",
        f"{len(held_out.indices):,}",
    )
    device = torch.device("cpu") if trainer_config.get("accelerator") == "cpu" else None
    tracker = show_progress if trainer_config.get("enable_progress_bar", True) else iterate_without_progress
    models = fit_models(data, train_examples, device, tracker)
    best = select_best_model(models, held_out)
    settings = replace(
        settings,
        holdout_fraction=holdout_fraction,
        candidates=len(models),
        learner=best.candidate.name,
        column_importances=best.candidate.column_importances,
        assumptions=best.candidate.assumptions,
    )
    model_file = write_model(directory / STAGE_NAME, best.candidate.model, best.card, settings)
    return collect_evidence(
        best.create_classifier(), model_file, settings, checked_examples
    ).issue_certificate()


def _compare_with_compression(
    recipe: Recipe, plan: RunPlan, holdout_certificate: HoldoutCertificate, directory: Path
) -> None:
    """Run the compression route in a subdirectory, and make the lower bound the run's certificate."""
    compression_directory = run_stages(recipe, plan, directory / COMPRESSION_DIRECTORY)
    compression_bound = read_certificate(compression_directory).bound
    notes = [
        f"The hold-out gave {format_bound(holdout_certificate.bound)}, and compression gave "
        f"{format_bound(compression_bound)} with 1/{COMPRESSION_CANDIDATES} of delta."
    ]
    if holdout_certificate.bound <= compression_bound:
        write_holdout_result(directory, holdout_certificate, notes)
        return
    copy_certificate(compression_directory, directory)
    stages = read_finished_stages(compression_directory)
    write_result(directory, {"stages": stages, "chosen": COMPRESSION_DIRECTORY, NOTES_KEY: notes})

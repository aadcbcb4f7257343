"""Comparison of trained runs, and of those that the release stored."""

import pytest

import nflkit
from tests.helpers.project_paths import FIXTURE_DIRECTORY
from tests.integration.test_sweeps import create_failure_flags

RELEASED_RUNS = FIXTURE_DIRECTORY / "v0_1_0/runs"


def test_sweep_has_same_verdict_in_terminal_command_and_report(run_cli, recipe):
    flags = ["--sweep.model.lr=[0, 0.03]", "--sweep.seed_everything=[0, 1]", "--jobs=1", "--out=run"]
    fit_output = run_cli("fit", recipe, *flags).out
    [verdict] = [line for line in run_cli("compare", "run").out.splitlines() if "× the training time" in line]
    assert verdict in fit_output
    assert verdict in nflkit.report("run").read_text("utf-8")


def test_stages_are_paired_across_seeds_of_a_sweep(staged_recipe):
    overrides = {"stages.mix": None, "sweep.seed_everything": [3, 4]}
    trials = nflkit.fit(staged_recipe, "run", overrides, jobs=1).summary["trials"]
    differences = [row["stages"]["large"]["val/loss"] - row["stages"]["small"]["val/loss"] for row in trials]
    _, large = nflkit.compare("run", metric="val/loss").variants
    assert (large.name, large.seeds) == ("large", [3, 4])
    assert large.difference.mean == pytest.approx(sum(differences) / 2)


def test_stage_that_no_swept_key_affects_is_listed_once(staged_recipe):
    nflkit.fit(staged_recipe, "run", {"stages.mix": None, "sweep.stages.large.model.lr": [0, 1]}, jobs=1)
    names = [variant.name for variant in nflkit.compare("run").variants]
    assert names == ["small", "large: stages.large.model.lr=0", "large: stages.large.model.lr=1"]


def test_failed_trial_is_named(run_cli, recipe):
    run_cli("fit", recipe, *create_failure_flags("[error, a, b]"), "--jobs=1", "--out=run", status=2)
    assert nflkit.compare("run").notes == ["Omitted: run/trial-0/main (failed)."]


def test_released_sweep_is_compared_by_fold_error_without_times():
    comparison = nflkit.compare(RELEASED_RUNS / "sweep")
    best = comparison.variants[-1]
    assert comparison.metric == "fold/error"
    assert (best.name, best.difference.mean, best.time_ratio) == ("model.lr=0.1", -0.525, None)


def test_mixture_is_noted_as_fitted_on_validation_data():
    assert "mix was fitted on validation data" in nflkit.compare(RELEASED_RUNS / "staged").notes[0]

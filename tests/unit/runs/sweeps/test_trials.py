from pathlib import Path

import pytest

from nflkit.config.recipe import Recipe
from nflkit.runs.sweeps.trials import create_trials


def list_trial_settings(name, overrides=None):
    return [list(trial.settings.values()) for trial in create_trials(Recipe.read(name, overrides))]


@pytest.fixture
def sweep_recipe(recipe):
    recipe.write_text(recipe.read_text() + "sweep: {model.lr: [1, 2], seed_everything: [3, 4]}")
    return recipe


def test_trials_are_cartesian_product_of_axes(sweep_recipe):
    assert list_trial_settings(sweep_recipe) == [[1, 3], [1, 4], [2, 3], [2, 4]]


def test_override_removes_sweep_axes(sweep_recipe):
    assert list_trial_settings(sweep_recipe, {"model.lr": 7}) == [[3], [4]]
    assert list_trial_settings(sweep_recipe, {"sweep": None}) == [[]]


def test_child_recipe_replaces_or_removes_axes(sweep_recipe):
    Path("child.yaml").write_text(
        "extends: tiny.yaml\nsweep: {model.init_args.lr: [5], seed_everything: null}"
    )
    assert list_trial_settings("child.yaml") == [[5]]


def test_stage_override_takes_precedence_over_sweep():
    recipe = Recipe.read("googlenet_vit", {"stages.vit.model.lr": 0.5, "sweep.model.lr": [1, 2]})
    stages = create_trials(recipe)[0].recipe.resolve_stages()
    assert [stages[name]["model"]["init_args"]["lr"] for name in ("googlenet", "vit")] == [1, 0.5]


def test_mapping_override_removes_nested_axis():
    assert list(Recipe.read("select", {"model.network_args": {"depth": 7}}).get_sweep_axes()) == ["model.lr"]


def test_child_recipe_value_removes_inherited_axis():
    Path("child.yaml").write_text("extends: select\nmodel: {init_args: {lr: 0.5}}")
    assert list(Recipe.read("child.yaml").get_sweep_axes()) == ["model.network_args.depth"]


def test_callback_axis_accepts_none(recipe):
    overrides = {"callbacks.ed.weight": 0.1, "sweep.callbacks.ed": [None, "nflkit.EDRegularizer"]}
    without_callback, with_callback = (
        trial.recipe.resolve_stages()["main"]["callbacks"]
        for trial in create_trials(Recipe.read(recipe, overrides))
    )
    assert without_callback == {}
    assert with_callback["ed"] == {
        "class_path": "nflkit.EDRegularizer",
        "init_args": {"weight": 0.1},
    }

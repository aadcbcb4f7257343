import re

import pytest

import nflkit
from nflkit.config.recipe import Recipe
from nflkit.config.recipe_files import list_bundled_recipes

BUNDLED_RECIPES = list_bundled_recipes()


def test_recipes_command_lists_bundled_recipes(run_cli):
    assert [line.split()[0] for line in run_cli("recipes").out.splitlines()] == list(BUNDLED_RECIPES)


def test_copied_recipe_matches_bundled_recipe(run_cli):
    run_cli("recipes", "copy", "googlenet_swin")
    assert (
        Recipe.read("googlenet_swin.yaml").resolve_stages() == Recipe.read("googlenet_swin").resolve_stages()
    )


def test_copy_does_not_overwrite_existing_file(run_cli):
    run_cli("recipes", "copy", "googlenet_swin")
    assert "exists" in run_cli("recipes", "copy", "googlenet_swin", status=2).err


def test_unknown_recipe_error_suggests_closest_name(run_cli):
    assert "Did you mean 'googlenet_vit'" in run_cli("fit", "recipes/googlenet_vti.yaml", status=2).err


@pytest.mark.parametrize("name", BUNDLED_RECIPES)
def test_bundled_recipe_starts_with_its_command(name):
    assert BUNDLED_RECIPES[name].read_text().startswith(f"# nflkit fit recipes/{name}.yaml")


@pytest.mark.parametrize("name", BUNDLED_RECIPES)
def test_bundled_recipe_is_valid(run_cli, name):
    flags = ["--data.root=nowhere"] if uses_image_data(name) else []
    for key, values in Recipe.read(name).get_sweep_axes().items():
        flags.append(f"--sweep.{key}={values[-1:]}")
    assert "is valid" in run_cli("recipes", "check", name, *flags).out


def uses_image_data(name):
    return all(
        stage["data"]["class_path"] == "nflkit.ImageData"
        for stage in Recipe.read(name).resolve_stages().values()
    )


# The other recipes are run by the tests of their features, or differ from these only in their data.
OFFLINE_RECIPES = [
    name
    for name in BUNDLED_RECIPES
    if ("/" not in name or name.endswith("cifar10") or "certify" in name)
    and not re.search("pretrained|clip|bert|ppo|grokking|gap|sample_size_", name)
]


@pytest.mark.parametrize("name", OFFLINE_RECIPES)
def test_offline_recipe_runs_all_stages(name):
    limits = {f"trainer.limit_{split}_batches": 2 for split in ("train", "val", "test")}
    overrides = {"data.path": "sample", "data.batch_size": 2, "trainer.max_epochs": 1, "trainer.devices": 1}
    if "certify" in name:
        overrides |= {"data.batch_size": 20, "data.test_fraction": 0.2} | (
            {"data.train_size": 40} if uses_image_data(name) else {}
        )
    if name == "certify_images":
        overrides |= {"data.batch_size": 500, "callbacks.compression.rounds": 2}
    if "/" in name and uses_image_data(name):
        overrides |= {"model.image_size": 32, "trainer.enable_checkpointing": False}
    if name in ("sample_size", "select"):
        overrides |= {"sweep": None}
    if name == "sample_size":
        overrides |= {"trainer.max_steps": 2}
    if "ed_vit" in name:
        overrides |= {"callbacks.monitor.num_paths": 2}
    run = nflkit.fit(name, overrides=limits | overrides)
    assert list(run.results) == list(Recipe.read(name).resolve_stages())
    assert all(metrics["test/loss"] >= 0 for metrics in run.results.values())

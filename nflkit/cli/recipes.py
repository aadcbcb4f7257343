"""`nflkit recipes`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nflkit.cli.console import parse_flags
from nflkit.cli.parser import add_command
from nflkit.cli.startup import pause_gc_during_imports
from nflkit.config.recipe_files import find_recipe, list_bundled_recipes, read_recipe_summary
from nflkit.exceptions import StorageError
from nflkit.utils.logging import configure_logging


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    add_command(actions, "list", "list the bundled recipes (the default)")
    copy = add_command(actions, "copy", "copy a bundled recipe, to edit it")
    copy.add_argument("recipe", metavar="RECIPE")
    copy.add_argument(
        "destination", metavar="TO", nargs="?", type=Path, default=Path(), help="a file or directory"
    )
    check = add_command(actions, "check", "validate a recipe, with any flags of `fit`, without training")
    check.add_argument("recipe", metavar="RECIPE")


def run(arguments: Namespace) -> None:
    if arguments.action == "copy":
        _copy_recipe(find_recipe(arguments.recipe), arguments.destination)
    elif arguments.action == "check":
        _check_recipe(arguments.recipe, arguments.flags)
    else:
        recipes = list_bundled_recipes()
        for name, path in recipes.items():
            print(f"{name:{max(map(len, recipes))}}  {read_recipe_summary(path)}")


def _copy_recipe(source: Path, destination: Path) -> None:
    if destination.is_dir() or not destination.suffix:
        destination /= source.name
    if destination.exists():
        raise StorageError(f"{destination} exists, and was not overwritten. Choose another destination.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(source.read_bytes())
    print(f"Edit {destination}, then run: nflkit fit {shlex.quote(str(destination))}")


def _check_recipe(name: str, flags: dict[str, str]) -> None:
    from nflkit.config.recipe import Recipe

    recipe = Recipe.read(name, parse_flags(flags))

    with pause_gc_during_imports():
        from nflkit.runs.sweeps.trials import Worker, create_trials

    configure_logging()
    worker = Worker()
    trials = create_trials(recipe)
    for trial in trials:
        stages = worker.validate_trial(trial, offline=True).stages
    sweep_message = f" Trials: {len(trials):,}." if recipe.get_sweep_axes() else ""
    print(f"{recipe.path} is valid.{sweep_message} Stages: {', '.join(stage.name for stage in stages)}")

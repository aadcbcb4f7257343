"""Recipe file lookup, and YAML parsing and formatting.

A recipe is a YAML file that configures a run. The bundled recipes are distributed with the package, and can
be referred to by name.
"""

import io
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from nflkit.exceptions import RecipeError
from nflkit.utils.validation import get_first_line, suggest_choice

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 50

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The recipes are inside the package in a wheel, and next to it in a source checkout.
BUNDLED_DIRECTORY = _PACKAGE_DIRECTORY / "recipes"
if not BUNDLED_DIRECTORY.is_dir():
    BUNDLED_DIRECTORY = _PACKAGE_DIRECTORY.parent / "recipes"


def list_bundled_recipes() -> dict[str, Path]:
    """Return the path of each bundled recipe by name, with those in subdirectories last."""
    paths = sorted(BUNDLED_DIRECTORY.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    recipes = {}
    for path in paths:
        name = path.relative_to(BUNDLED_DIRECTORY).with_suffix("").as_posix()
        recipes[name] = path
    return recipes


def find_recipe(name: str | Path) -> Path:
    """Return `name` if it is a file, or else the bundled recipe, as in `ed_vit` or `recipes/ed_vit.yaml`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    bundled = list_bundled_recipes()
    short_name = path.as_posix()
    if short_name.startswith("recipes/"):
        short_name = short_name.removeprefix("recipes/").removesuffix(".yaml")
    if short_name in bundled:
        return bundled[short_name]
    sibling_files = [str(sibling) for sibling in path.parent.glob("*.y*ml")]
    suggestion = suggest_choice(short_name, [*bundled, *sibling_files], show_choices=False)
    hint = suggestion or " `nflkit recipes` lists the bundled ones."
    raise RecipeError(
        f"There is no recipe {str(name)!r}: expected a YAML file or a bundled recipe's name.{hint}"
    )


def read_recipe_summary(path: Path) -> str:
    """Return a bundled recipe's summary: its second line, after the command that runs the recipe."""
    return path.read_text(encoding="utf-8").splitlines()[1].lstrip("# ")


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parse `text` as YAML 1.2, in which `1e-3` is a number and a duplicate key is an error.

    Args:
        text: The YAML text.
        source: The file or flag that `text` comes from, for error messages.

    Returns:
        The parsed value, which has only JSON types.

    Raises:
        RecipeError: If `text` is invalid, or exceeds `MAX_VALUES` or `MAX_DEPTH`.
    """
    try:
        value = YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        raise RecipeError(_format_syntax_error(error, text, source)) from error
    except (YAMLError, ValueError, RecursionError) as error:
        raise RecipeError(f"{source}: not valid YAML in UTF-8 ({get_first_line(error)}).") from error
    return _to_json_types(value, count(1), source)


def _format_syntax_error(error: MarkedYAMLError, text: str | bytes, source: object) -> str:
    """Return a message with the line of `error`, and a remedy for tabs and non-breaking spaces."""
    location = f"{source}, line {error.problem_mark.line + 1}" if error.problem_mark else str(source)
    problem, _, _ = str(error.problem).partition(" with value")
    message = f"{location}: not valid YAML ({problem})."
    if "\\t" in problem:
        message += " Indent with spaces, not tabs."
    if isinstance(text, bytes):
        text = text.decode(errors="ignore")
    if "\N{NO-BREAK SPACE}" in text:
        message += " The text contains non-breaking spaces (U+00A0). Replace them with spaces."
    return message


def _to_json_types(value: Any, value_counter: Iterator[int], source: object, depth: int = 0) -> Any:
    """Convert `value` to JSON types and expand aliases. The limits stop unbounded alias expansion.

    Args:
        value: The parsed YAML value.
        value_counter: Counter of the converted values, which all recursive calls share.
        source: The file or flag that `value` comes from, for error messages.
        depth: Nesting depth of `value`.
    """
    if next(value_counter) > MAX_VALUES or depth > MAX_DEPTH:
        raise RecipeError(
            f"{source}: a recipe is limited to {MAX_VALUES:,} values and a nesting depth of {MAX_DEPTH}, "
            "after alias expansion."
        )
    if isinstance(value, dict):
        return {
            str(key): _to_json_types(item, value_counter, source, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_to_json_types(item, value_counter, source, depth + 1) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def read_document(path: Path) -> dict[str, Any]:
    """Parse the recipe file at `path`, which must contain a mapping."""
    byte_count = path.stat().st_size
    if byte_count > MAX_BYTES:
        raise RecipeError(
            f"{path} is not a recipe: the size is limited to {MAX_BYTES:,} bytes, got {byte_count:,}."
        )
    document = parse_yaml(path.read_bytes(), path)
    if not isinstance(document, dict):
        raise RecipeError(
            f"{path} is not a recipe: expected a mapping with keys such as `model` and `data`, got "
            f"{type(document).__name__}."
        )
    return document


def format_yaml(value: Any) -> str:
    yaml = YAML(pure=True)
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()

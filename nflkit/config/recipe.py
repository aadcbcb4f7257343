"""Resolution of a recipe file, the recipes that it extends and the overrides into per-stage configs.

A recipe is a YAML file that describes one or more stages, each of which is one `Trainer.fit`. It may inherit
from another recipe with `extends`. Flags are overrides by dotted key. A sweep lists several values for some
keys (its axes), and a trial is the recipe with one value of each applied as a flag.

`Recipe` keeps the files and flags unmerged, so that an error can name the one that it comes from.
`resolve_stages` merges them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nflkit.config import instantiation
from nflkit.config.overrides import (
    MISSING,
    STAGE_KEYS,
    Config,
    apply_flag,
    assign_setting,
    expand_override,
    get_nested_value,
    iterate_settings,
    select_target_stages,
)
from nflkit.config.recipe_files import find_recipe, read_document
from nflkit.config.sweep_axes import is_sweep_flag, resolve_sweep_axes
from nflkit.exceptions import RecipeError, SettingError
from nflkit.utils.validation import require, suggest_choice

_CALLBACK_KEY_PATTERN = re.compile(r"callbacks\.[^.]+")
_STAGE_NAME_PATTERN = re.compile(r"[\w-]+")


@dataclass(frozen=True)
class Recipe:
    """A recipe with the files that it extends and its overrides.

    Attributes:
        files: The parsed content of each file: the recipe's own first, then its ancestors in order.
        flags: The overrides, by expanded dotted key. In a trial, they include the swept values.
        swept_keys: In a trial, maps each expanded swept key to the key as it is written in the sweep.
    """

    files: dict[Path, Config]
    flags: dict[str, Any]
    swept_keys: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str | Path, overrides: Mapping[str, Any] | None = None) -> "Recipe":
        """Read a recipe and the recipes that it extends, and make their directories importable.

        Args:
            name: Path of a YAML file, or name of a bundled recipe.
            overrides: Values by dotted key, as in `{"model.lr": 0.1}`.

        Raises:
            RecipeError: If a file is missing or malformed.
        """
        files = _read_inheritance_chain(find_recipe(name), descendants={})
        for path in files:
            instantiation.add_import_directory(path.parent)
        instantiation.add_import_directory(Path.cwd())
        overrides = overrides or {}
        flags = dict(expand_override(key, value) for key, value in overrides.items())
        return cls(files, flags)

    @property
    def path(self) -> Path:
        """The path of the recipe's own file."""
        return next(iter(self.files))

    def get_sweep_axes(self) -> dict[str, list]:
        """Return the values of each swept key. A flag or a child recipe that sets a key removes its axis."""
        with self.add_config_source_to_errors():
            return resolve_sweep_axes(reversed(self.files.values()), self.flags)

    def create_trial(self, settings: Mapping[str, Any]) -> "Recipe":
        """Return this recipe with `settings`, one value for each swept key, applied as overrides.

        A trial uses one device and no progress bar unless the recipe sets these.
        """
        if not settings:
            return self
        swept_values = {}
        swept_keys = {}
        for key, value in settings.items():
            expanded_key, expanded_value = expand_override(key, value)
            swept_values[expanded_key] = expanded_value
            swept_keys[expanded_key] = key

        # A component that the trial sets to null takes no arguments.
        null_prefixes = tuple(f"{key}." for key, value in swept_values.items() if value is None)
        all_flags = swept_values | self.flags
        # Apply general keys before specific ones, so that the component that a key refers to exists.
        sorted_keys = sorted(all_flags, key=_get_key_specificity)
        flags = {key: all_flags[key] for key in sorted_keys if not key.startswith(null_prefixes)}

        trial_defaults = {"trainer": {"devices": 1, "enable_progress_bar": False}}
        files = self.files | {Path("a sweep's defaults"): trial_defaults}
        return Recipe(files, flags, swept_keys)

    def resolve_stages(self) -> dict[str, Config]:
        """Return the merged config of each stage, in execution order.

        Flags take precedence over the recipe, and the recipe over the one that it extends. Within a file, a
        stage's settings take precedence over the top level.
        """
        stages = self._merge_files()
        with self.add_config_source_to_errors():
            self._apply_flags(stages)
        for config in stages.values():
            _normalize_callbacks(config)
        return stages

    def _merge_files(self) -> dict[str, Config]:
        """Return the config of each stage before flags. A recipe without stages has the stage "main"."""
        common: Config = {}
        stages: dict[str, Config] = {}
        for path, document in reversed(self.files.items()):
            top_level = {key: value for key, value in document.items() if key in STAGE_KEYS}
            common = instantiation.merge_configs(common, top_level)
            for key_path, value in iterate_settings(top_level):
                target_names = select_target_stages(stages, key_path)
                assign_setting(stages, target_names, key_path, value)
            with Recipe({path: document}, flags={}).add_config_source_to_errors():
                stages = _merge_stage_entries(stages, common, document.get("stages") or {})
        return stages or {"main": common}

    def _apply_flags(self, stages: dict[str, Config]) -> None:
        for key, value in self.flags.items():
            # A sweep may set a callback to null even if the recipe does not define that callback.
            is_swept_callback = key in self.swept_keys and _CALLBACK_KEY_PATTERN.fullmatch(key)
            if is_swept_callback and value is None:
                assign_setting(stages, list(stages), key.split("."), None)
            elif not is_sweep_flag(key):
                apply_flag(stages, key, value)

    @contextmanager
    def add_config_source_to_errors(self, stage: str | None = None) -> Iterator[None]:
        """Convert a `SettingError` to a `RecipeError` that names the flag, or the file and key, at fault."""
        try:
            yield
        except SettingError as error:
            raise RecipeError(f"{self._find_source(error.key, stage)}: {error.problem}") from error

    def _find_source(self, key: str, stage: str | None) -> str:
        """Return the location, for an error message, of the setting that determines `key` in `stage`."""
        candidate_keys = [f"stages.{stage}.{key}", key] if stage else [key]
        for flag in reversed(self.flags):
            if not any(_keys_overlap(flag, candidate) for candidate in candidate_keys):
                continue
            if flag in self.swept_keys:
                return f"{self.path}: sweep.{self.swept_keys[flag]}"
            return f"{self.path}: --{flag}"

        for path, document in self.files.items():
            for candidate in candidate_keys:
                if get_nested_value(document, candidate.split(".")) is not MISSING:
                    return f"{path}: {candidate}"

        has_stages = any("stages" in document for document in self.files.values())
        missing_key = candidate_keys[0] if has_stages else key
        return f"{self.path}: {missing_key}"


def _keys_overlap(first: str, second: str) -> bool:
    """Return whether two dotted keys are equal, or one is nested in the other."""
    return first == second or first.startswith(f"{second}.") or second.startswith(f"{first}.")


def _get_key_specificity(key: str) -> tuple[bool, int]:
    """Return a sort key that puts top-level keys before those of a stage, and short keys before long ones."""
    return key.startswith("stages."), key.count(".")


def _normalize_callbacks(config: Config) -> None:
    """Remove the null callbacks of `config`, and expand each bare class path to a spec, in place."""
    callbacks = config.get("callbacks") or {}
    if not isinstance(callbacks, dict):
        return  # validation reports the invalid type
    specs = {}
    for name, spec in callbacks.items():
        if isinstance(spec, str):
            specs[name] = {"class_path": spec}
        elif spec is not None:
            specs[name] = spec
    config["callbacks"] = specs


def _read_inheritance_chain(path: Path, descendants: dict[Path, Config]) -> dict[Path, Config]:
    """Read `path` and its ancestors.

    Args:
        path: The file to read.
        descendants: The files that extend `path`, with their content.

    Returns:
        The content of `descendants`, `path` and its ancestors, in that order.
    """
    document = read_document(path)
    files = descendants | {path: document}
    with Recipe({path: document}, flags={}).add_config_source_to_errors():
        _check_document_structure(document)
        if document.get("extends") is None:
            return files
        parent = _find_parent_recipe(document["extends"], path.parent)
        is_circular = any(parent.samefile(file) for file in files)
        require(not is_circular, "extends", f"circular inheritance: {parent} is extending itself.")
    return _read_inheritance_chain(parent, files)


def _find_parent_recipe(name: Any, directory: Path) -> Path:
    """Resolve the value of `extends`. A name with a suffix is a file path relative to `directory`."""
    require(
        isinstance(name, str), "extends", f"expected a bundled recipe's name or a .yaml file, got {name!r}."
    )
    is_file_path = bool(Path(name).suffix)
    try:
        return find_recipe(directory / name if is_file_path else name)
    except RecipeError as error:
        raise SettingError("extends", str(error)) from error


def _check_document_structure(document: Config) -> None:
    instantiation.check_keys(document, [*STAGE_KEYS, "extends", "stages", "sweep"])
    stages = document.get("stages") or {}
    require(
        isinstance(stages, dict),
        "stages",
        f"expected a mapping from stage names to settings, got {stages!r}.",
    )
    for name, entry in stages.items():
        key = f"stages.{name}"
        require(
            _STAGE_NAME_PATTERN.fullmatch(name) is not None,
            key,
            f"name a stage with letters, digits, _ and - only, got {name!r}.",
        )
        require(
            isinstance(entry, dict | None), key, f"expected a mapping of settings or null, got {entry!r}."
        )
        with instantiation.prefix_setting_errors(key):
            instantiation.check_keys(entry or {}, STAGE_KEYS)


def _merge_stage_entries(inherited: dict[str, Config], common: Config, entries: Config) -> dict[str, Config]:
    """Merge one file's stages into the inherited ones.

    Args:
        inherited: The config of each stage of the recipe that the file extends.
        common: The merged top-level settings, from which a new stage starts.
        entries: The file's `stages` mapping. A null entry drops an inherited stage.

    Returns:
        The config of each stage, in execution order.
    """
    stages = {}
    for name in _order_stages(inherited, common, entries):
        entry = entries.get(name, {})
        if name in inherited and entry is None:
            continue
        base_config = inherited.get(name, common)
        stages[name] = instantiation.merge_configs(base_config, entry or {})
    return stages


def _order_stages(inherited: dict[str, Config], common: Config, entries: Config) -> list[str]:
    """Return all stage names. A new stage precedes the entry that is listed after it, or else is last."""
    names = list(inherited)
    insertion_index = len(names)
    for name, entry in reversed(entries.items()):
        if name not in inherited:
            # A new stage without a model is most likely a misspelling of an inherited one.
            has_model = entry is not None and ("model" in common or "model" in entry)
            require(
                has_model or not inherited,
                f"stages.{name}",
                f"there is no inherited stage {name!r} to override.{suggest_choice(name, inherited)}",
            )
            names.insert(insertion_index, name)
        insertion_index = names.index(name)
    return names

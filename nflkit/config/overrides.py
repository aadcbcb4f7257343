"""Application of overrides, given as dotted keys, to the configs of a recipe's stages.

A key path is a dotted key split into its parts, as in `["trainer", "max_epochs"]`.

A stage is one `Trainer.fit` of a recipe, and its config has the sections in `STAGE_KEYS`. The model, the data
and each callback are components, which are given as specs: `{class_path, init_args}`. A flag is an override
from the command line or from Python. It applies to one stage if its key starts with `stages.NAME`, and
otherwise to every stage that accepts it.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nflkit.config import instantiation
from nflkit.exceptions import SettingError
from nflkit.utils.validation import require, require_choice, suggest_choice

Config = dict[str, Any]
STAGE_KEYS = ["seed_everything", "model", "data", "trainer", "callbacks", "compile"]
MISSING = object()
_SUGGESTED_FLAGS = [*STAGE_KEYS, "stages", "sweep", "out", "index", "jobs"]
_COMPONENT_KEY_PATTERN = re.compile(
    r"(?P<component>(?:stages\.[^.]+\.)?(?:model|data|callbacks\.[^.]+))"  # the key of a spec
    r"(?:\.(?P<subkey>.+))?"  # an optional key inside that spec
)


def build_nested_config(key_path: list[str], value: Any) -> Config:
    """Nest `value` under `key_path`, so that `["a", "b"]` gives `{"a": {"b": value}}`."""
    for key in reversed(key_path):
        value = {key: value}
    return value


def get_nested_value(config: Any, key_path: list[str]) -> Any:
    """Return the value at `key_path` in nested dictionaries, or `MISSING` if there is none."""
    value = config
    for key in key_path:
        if not isinstance(value, dict) or key not in value:
            return MISSING
        value = value[key]
    return value


def iterate_settings(config: Config, prefix: tuple[str, ...] = ()) -> Iterator[tuple[list[str], Any]]:
    """Yield the key path and the value of each setting. A spec or an argument is a single setting."""
    is_in_arguments = "init_args" in prefix
    for key, value in config.items():
        is_section = isinstance(value, dict) and not instantiation.is_spec(value)
        if is_section and not is_in_arguments:
            yield from iterate_settings(value, (*prefix, key))
        else:
            yield [*prefix, key], value


def expand_override(key: str, value: Any) -> tuple[str, Any]:
    """Expand `data.path` to `data.init_args.path`, and `callbacks.ed=X` to `callbacks.ed.class_path=X`.

    Returns:
        The expanded key, and the value with a `Path` converted to a string.
    """
    match = _COMPONENT_KEY_PATTERN.fullmatch(key)
    if match is not None:
        component = match["component"]
        subkey = match["subkey"]
        if subkey is None and isinstance(value, str):
            key = f"{component}.class_path"
        elif subkey is not None and subkey.partition(".")[0] not in instantiation.SPEC_KEYS:
            key = f"{component}.init_args.{subkey}"
    if isinstance(value, Path):
        value = str(value)
    return key, value


def apply_flag(stages: dict[str, Config], key: str, value: Any) -> None:
    """Apply one override to the stage that it names, or else to all stages that accept it.

    Args:
        stages: The config of each stage, by name. It is modified in place.
        key: Expanded dotted key, optionally with the prefix `stages.NAME`.
        value: The new value. An empty mapping is equivalent to None.

    Raises:
        SettingError: If `key` names an unknown stage, section or callback.
    """
    key_path = key.split(".")
    if key_path[0] == "stages":
        require(len(key_path) > 1, key, "expected a stage name, as in --stages.NAME.trainer.max_epochs=1.")
        _, stage_name, *key_path = key_path
        require_choice(stage_name, stages, key)
        if not key_path:
            _drop_stage(stages, stage_name, value)
            return
        target_names = [stage_name]
    else:
        target_names = select_target_stages(stages, key_path)

    section = key_path[0]
    require(section in STAGE_KEYS, key, f"unknown key.{suggest_choice(section, _SUGGESTED_FLAGS)}")
    sets_class = "class_path" in key_path or instantiation.is_spec(value)
    if section == "callbacks" and len(key_path) > 1 and not sets_class:
        _check_callback_exists(stages, key_path[1], key)
    assign_setting(stages, target_names, key_path, None if value == {} else value)


def _drop_stage(stages: dict[str, Config], name: str, value: Any) -> None:
    """Apply the override `stages.NAME=value`. Only None is valid, and it removes the stage."""
    require(
        value is None and len(stages) > 1,
        f"stages.{name}",
        f"can only be null, which drops one of several stages, got {value!r} with {len(stages)} stage(s).",
    )
    del stages[name]


def _check_callback_exists(stages: dict[str, Config], name: str, key: str) -> None:
    known_names: set[str] = set()
    for config in stages.values():
        known_names.update(config.get("callbacks") or {})
    require(name in known_names, key, f"there is no callback {name!r}.{suggest_choice(name, known_names)}")


def assign_setting(
    stages: dict[str, Config], target_names: list[str], key_path: list[str], value: Any
) -> None:
    """Merge `value` at `key_path` into each of the stages in `target_names`, in place."""
    override = build_nested_config(key_path, value)
    for name in target_names:
        stages[name] = instantiation.merge_configs(stages[name], override)


def select_target_stages(stages: dict[str, Config], key_path: list[str]) -> list[str]:
    """Return the stages that accept the setting or, if none does, all, so that validation reports it."""
    accepting_names = [name for name, config in stages.items() if _accepts_setting(config, key_path)]
    return accepting_names or list(stages)


def _accepts_setting(config: Config, key_path: list[str]) -> bool:
    """Return whether a setting for all stages applies to the stage with this `config`.

    It does not if the stage sets its section to null, or if the stage's class has no such parameter.
    """
    section = key_path[0]
    if section in config and config[section] is None:
        return False
    is_argument = "init_args" in key_path[:-1]
    if not is_argument:
        return True

    init_args_index = key_path.index("init_args")
    spec = get_nested_value(config, key_path[:init_args_index])
    if not instantiation.is_spec(spec):
        return False
    argument_name = key_path[init_args_index + 1]
    try:
        cls = instantiation.import_class(spec["class_path"])
        return argument_name in instantiation.get_argument_names(cls)
    except SettingError:
        return True  # validation reports the invalid class_path

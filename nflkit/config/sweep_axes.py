"""Resolution of a sweep's axes across inherited recipe files and flags.

An axis is a dotted key with the list of values to try, as in `model.lr: [0.1, 0.3]`. A sweep runs one trial
for each combination of values. Axes are matched by their expanded key, so that `model.lr` and
`model.init_args.lr` are the same axis.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nflkit.config.overrides import MISSING, Config, build_nested_config, expand_override, get_nested_value
from nflkit.utils.validation import require

MAX_TRIALS = 10_000


class _Axis(NamedTuple):
    """A swept key as it is written in the sweep, and its values before validation."""

    key: str
    values: Any


def is_sweep_flag(flag: str) -> bool:
    return flag.partition(".")[0] == "sweep"


def resolve_sweep_axes(documents: Iterable[Config], flags: Mapping[str, Any]) -> dict[str, list]:
    """Merge the sweeps of all files and flags. A later setting of a swept key removes its axis.

    Args:
        documents: The parsed recipe files, from the most distant ancestor to the recipe itself.
        flags: The overrides, by expanded dotted key.

    Returns:
        The values of each swept key.

    Raises:
        SettingError: If a sweep is malformed or has more than `MAX_TRIALS` trials.
    """
    axes_by_expanded_key: dict[str, _Axis] = {}
    for settings, sweep in _iterate_layers(documents, flags):
        if sweep is None:
            axes_by_expanded_key.clear()
            continue
        require(
            isinstance(sweep, dict), "sweep", f"expected a mapping from dotted keys to lists, got {sweep!r}."
        )
        for expanded_key in list(axes_by_expanded_key):
            if _overrides_axis(settings, expanded_key):
                del axes_by_expanded_key[expanded_key]
        for key, values in sweep.items():
            expanded_key, _ = expand_override(key, None)
            axes_by_expanded_key[expanded_key] = _Axis(key, values)

    axes = {axis.key: axis.values for axis in axes_by_expanded_key.values() if axis.values is not None}
    _check_axes(axes)
    return axes


def _iterate_layers(documents: Iterable[Config], flags: Mapping[str, Any]) -> Iterator[tuple[Config, Any]]:
    """Yield the `(settings, sweep)` of each file and flag, in order of increasing precedence."""
    for document in documents:
        yield document, document.get("sweep", {})
    for flag, value in flags.items():
        if is_sweep_flag(flag):
            _, _, swept_key = flag.partition(".")
            sweep = {swept_key: value} if swept_key else value
            yield {}, sweep
    for flag, value in flags.items():
        if not is_sweep_flag(flag):
            yield build_nested_config(flag.split("."), value), {}


def _overrides_axis(settings: Config, expanded_key: str) -> bool:
    """Return whether `settings` sets the swept key. `init_args` alone leave the class to the sweep."""
    value = get_nested_value(settings, expanded_key.split("."))
    has_only_arguments = isinstance(value, dict) and value.keys() == {"init_args"}
    return value is not MISSING and not has_only_arguments


def _check_axes(axes: dict[str, Any]) -> None:
    for key, values in axes.items():
        require(
            _is_list_of_distinct_values(values),
            f"sweep.{key}",
            "expected a dotted key with a list of distinct values, as in model.lr: [0.1, 0.3], got "
            f"{values!r}.",
        )
    trial_count = math.prod(len(values) for values in axes.values())
    require(
        trial_count <= MAX_TRIALS, "sweep", f"has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}."
    )


def _is_list_of_distinct_values(values: object) -> bool:
    if not isinstance(values, list) or not values:
        return False
    representations = {repr(value) for value in values}  # the values may be unhashable
    return len(representations) == len(values)

"""Validation of the sizes in a stored network's arguments, before any memory is allocated."""

from nflkit.utils.validation import require


def check_size(key: str, value: object, minimum: int, maximum: int) -> None:
    """Raise a `SettingError` unless the network argument `key` is an integer in the closed range."""
    is_valid = isinstance(value, int) and minimum <= value <= maximum
    require(is_valid, key, f"must be an integer from {minimum:,} to {maximum:,}, got {value!r}.")

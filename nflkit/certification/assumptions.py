"""The sentences in which a certificate states its assumptions."""

from nflkit.certification.bound_config import BoundConfig

_PRIOR_ASSUMPTIONS = {
    "untrained": "The starting weights are fixed or random numbers, which have seen no data.",
    "other-data": "The starting weights were trained on other data, with none of the counted examples.",
    "held-out": "The starting weights were trained on a separate part of the data, which is not counted.",
}
ASSERTED_INDEPENDENCE = "Independence was asserted with assume_independent, which overrides its checks."


def describe_population(group_count: int | None, is_deduplicated: bool) -> str:
    if is_deduplicated:
        return "new distinct examples from the same source, each counted once,"
    if group_count is None:
        return "new data from the same source"
    return "new groups from the same source, each weighted equally,"


def list_assumptions(config: BoundConfig, n: int, calibration_count: int, is_grouped: bool) -> list[str]:
    """Return the assumptions for `n` counted examples and `calibration_count` that calibrate BatchNorm."""
    if config.balanced:
        sampling_assumption = (
            f"The {n:,} examples were drawn independently within each class, equally many of each, and new "
            "examples of a class come from the same distribution."
        )
    else:
        sampling_assumption = (
            f"The {n:,} examples were drawn independently from the distribution that new data will come "
            "from. If their classes were balanced first, the bound holds for data that is balanced too."
        )
    assumptions = [
        sampling_assumption,
        _PRIOR_ASSUMPTIONS[config.prior],
        "The architecture, the starting weights and the preprocessing are one of at most "
        f"2^{config.allowance} choices that could have been listed without seeing these examples. "
        "Everything else is in the message.",
    ]
    if is_grouped:
        assumptions.append(
            "Each of these examples is a random one of its group, which is a declared group or a set of "
            "exact copies. The groups are independent, and the examples within a group need not be."
        )
    if config.assume_independent:
        assumptions.append(ASSERTED_INDEPENDENCE)
    if config.candidates > 1:
        assumptions.append(
            f"It may be the best of {config.candidates:,} certificates, and pays for that choice."
        )
    if calibration_count:
        assumptions.append(
            f"BatchNorm's statistics come from {calibration_count:,} further, uncounted examples."
        )
    if config.subsample is not None:
        assumptions.append(
            f"Errors were counted on {config.subsample:,} draws with replacement, which follow from the "
            "message's hash. The message was not chosen for the draws that it leads to."
        )
    if config.smoothing is not None:
        assumptions.append(f"For log loss, a share {config.smoothing:g} of each prediction is made uniform.")
    return assumptions

"""The independence checks of held-out data, and their record in a hold-out certificate."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nflkit.certification.holdout.certificate import Check
from nflkit.certification.holdout.data import HoldoutData, convert_to_array
from nflkit.certification.holdout.sampling import encode_column
from nflkit.certification.independence import report
from nflkit.certification.independence.checks import check_independence
from nflkit.certification.independence.conversion import convert_inputs
from nflkit.certification.independence.examples import ExampleSummarizer

OPTIONS = report.OptionNames("groups=", "periods=")


class IndependenceChecker:
    """Checks `examples` for dependence. Pass it each batch, so that a stream is read only once."""

    def __init__(self, examples: HoldoutData) -> None:
        source = examples.source
        is_in_memory = isinstance(source, tuple) and not isinstance(source[0], Mapping)
        self._arrays: Any = source if is_in_memory else None
        self._summarizer = ExampleSummarizer()

    def add_batch(self, inputs: Any, targets: np.ndarray) -> None:
        if self._arrays is None:
            self._summarizer.add_batch(inputs, targets)

    def run_checks(self, groups: np.ndarray | None, has_times: bool) -> report.IndependenceReport:
        """Return the report, whose groups include exact copies, or raise `DependentDataError`."""
        if groups is not None:
            groups = encode_column(groups, len(groups), "groups")
        data: Any = self._summarizer.create_summary()
        if self._arrays is not None:
            inputs, targets = self._arrays
            data = convert_inputs(inputs, convert_to_array(targets))
        result = check_independence(data, groups=groups, has_times=has_times)
        report.require_no_findings(result.checks, OPTIONS)
        return result


def record_checks(checks: Iterable[report.Check]) -> list[Check]:
    return [Check(check.name, check.outcome) for check in checks]

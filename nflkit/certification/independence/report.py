"""The results of the independence checks.

A `Check` records one test of the data, whether it passed or not. A failed one has a `Finding`, whose remedy
names an option. That option has different names in the command line and in Python, so the message is
formatted only when `OptionNames` is known.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nflkit.exceptions import CertificationError

FindingKind = Literal["near_copies", "interpolation", "subjects", "drift", "overlap"]
RemedyFlag = Literal["--group", "--time", "--test"]


@dataclass(frozen=True)
class Finding:
    """Evidence of a dependence under which a bound on independent examples is invalid.

    Attributes:
        kind: The type of dependence.
        description: A sentence with the evidence, without a remedy.
        flag: The option of `nflkit certify` that resolves it.
        column: The column to pass to `flag`, or None if no column shows the dependence.
    """

    kind: FindingKind
    description: str
    flag: RemedyFlag
    column: str | None = None

    def format_message(self, group_option: str = "--group", time_option: str | None = "--time") -> str:
        """Return the description and the remedy, with the caller's names for its options.

        Args:
            group_option: Name of the option that declares groups.
            time_option: Name of the option that declares times, or None if the caller has none.
        """
        if self.flag == "--test":
            remedy = "Remove those examples from the test data."
        elif self.flag == "--time" and time_option is None:
            remedy = "Use the examples of one period, or pass the periods as groups."
        elif self.flag == "--time":
            column = repr(self.column) if self.column else "a column of times"
            remedy = f"Pass {column} as {time_option} to evaluate on the latest examples."
        elif self.column:
            remedy = f"Pass {self.column!r} as {group_option} to bound the error on new groups."
        else:
            remedy = f"Keep only the original examples, or pass the source of each one as {group_option}."
        if self.kind == "drift" and self.column is None:
            remedy += " If the rows are sorted by a score or a category and not by time, shuffle them."
        return f"{self.description} {remedy}"


@dataclass(frozen=True)
class Check:
    """The name of a check, a sentence with its outcome, and its finding if it failed."""

    name: str
    outcome: str
    finding: Finding | None = None

    @classmethod
    def from_finding(cls, name: str, finding: Finding) -> "Check":
        return cls(name, finding.description, finding)


@dataclass(frozen=True, eq=False)
class IndependenceReport:
    """The checks that were made on a set of examples.

    Attributes:
        checks: The checks, in the order in which they ran.
        groups: The group index of each example if there are exact copies or declared groups, else None. A
            bound is valid only if it counts each group once, and no group spans training and evaluation.
    """

    checks: tuple[Check, ...]
    groups: np.ndarray | None = None

    @property
    def findings(self) -> list[Finding]:
        """The reasons to refuse a bound."""
        return [check.finding for check in self.checks if check.finding]


@dataclass(frozen=True)
class OptionNames:
    """A caller's names for the options that declare groups and times, and that skip the checks."""

    group: str
    time: str | None
    assume_independent: str = "assume_independent=True"


class DependentDataError(CertificationError):
    """The checks have `findings`. The message gives their remedies with the names in `options`."""

    def __init__(self, findings: list[Finding], options: OptionNames, has_times: bool = False) -> None:
        super().__init__(findings, options, has_times)
        self.findings = findings
        self.options = replace(options, time=None) if has_times else options
        self.has_times = has_times

    def __str__(self) -> str:
        options = self.options
        messages = " ".join(finding.format_message(options.group, options.time) for finding in self.findings)
        override = f"{options.assume_independent} skips these checks"
        if all(finding.kind == "subjects" for finding in self.findings):
            override += ", which is correct if future rows share these values, as with a catalog of products"
        return f"The examples are not independent, so no guarantee holds. {messages} {override}."

    def describe_failed_verification(self) -> str:
        descriptions = " ".join(finding.description for finding in self.findings)
        return (
            f"The data fails the checks that the certificate records. {descriptions} Pass the certified "
            "data, and any groups= or periods= that it was certified with."
        )


def require_no_findings(checks: Iterable[Check], options: OptionNames, has_times: bool = False) -> None:
    """Raise `DependentDataError` if a check failed. With `has_times`, declaring times is not a remedy."""
    findings = [check.finding for check in checks if check.finding]
    if findings:
        raise DependentDataError(findings, options, has_times)

"""A comparison as a table and sentences, shared by the terminal output and the HTML report.

A comparison has several variants, each a configuration that was run with one or more seeds. The first is the
baseline, and the others are candidates. A candidate's verdict says whether the 95% interval of its difference
from the baseline, paired by seed, excludes 0.
"""

from nflkit.reports.comparison import Comparison, VariantResult
from nflkit.reports.findings import ResultTable
from nflkit.utils.metric_formatting import format_metric

MAX_VERDICT_SENTENCES = 4
SEED_SWEEP_ADVICE = (
    "To estimate the noise, repeat each fit with the same seeds, in a new directory: "
    "nflkit fit RECIPE --sweep.seed_everything='[0, 1, 2, 3, 4]'"
)


def create_comparison_table(comparison: Comparison) -> ResultTable:
    metric = comparison.metric
    rows = []
    for variant in comparison.variants:
        value = format_metric(metric, variant.mean)
        if variant.std is not None:
            value += f" ± {format_metric(metric, variant.std)}"
        difference = _format_difference(metric, variant)
        rows.append(
            [variant.name, str(len(variant.seeds)), value, difference, _format_time(variant), variant.verdict]
        )
    return ResultTable(["", "seeds", metric, "difference (95%)", "time", "verdict"], rows)


def create_comparison_sentences(comparison: Comparison) -> list[str]:
    """Return the verdicts, the advice that follows from them, and the comparison's notes."""
    baseline, *candidates = comparison.variants
    if not candidates:
        return [f"Only {baseline.name} has results, so there is no difference to report.", *comparison.notes]
    if len(candidates) <= MAX_VERDICT_SENTENCES:
        sentences = [_describe_verdict(comparison, candidate) for candidate in candidates]
    else:
        sentences = [f"Each difference in {comparison.metric} is from {baseline.name}."]
    verdicts = [candidate.verdict for candidate in candidates]
    if "no interval" in verdicts or "unpaired" in verdicts:
        sentences.append(SEED_SWEEP_ADVICE)
    if len(candidates) > 1 and ("better" in verdicts or "worse" in verdicts):
        sentences.append(f"The intervals are not adjusted for making {len(candidates)} comparisons.")
    return sentences + comparison.notes


def _describe_verdict(comparison: Comparison, candidate: VariantResult) -> str:
    """Return the sentence that compares `candidate` with the baseline, or says why that is impossible."""
    baseline_name = comparison.variants[0].name
    if candidate.difference is None:
        reason = "they share no seed" if candidate.verdict == "unpaired" else "their data differs"
        return f"{candidate.name} cannot be compared with {baseline_name}, because {reason}."

    pair_count = candidate.difference.pair_count
    direction = "lower" if comparison.mode == "min" else "higher"
    difference = _format_difference(comparison.metric, candidate)
    evidence = f"{difference} in {comparison.metric}, where {direction} is better"
    if candidate.time_ratio is not None:
        evidence += f", for {candidate.time_ratio:.2f}× the training time"
    if candidate.verdict == "no interval":
        reason = "One seed allows" if pair_count == 1 else "Equal differences in all seeds allow"
        return (
            f"{candidate.name} against {baseline_name}: {evidence}. "
            f"{reason} no interval, so this may be noise."
        )
    relation = "within noise of" if candidate.verdict == "within noise" else f"{candidate.verdict} than"
    return f"{candidate.name} is {relation} {baseline_name} over {pair_count} paired seeds: {evidence}."


def _format_difference(metric: str, variant: VariantResult) -> str:
    """Format the difference and any interval. A difference of fractions is in percentage points."""
    if variant.difference is None:
        return ""
    is_percentage = format_metric(metric, 0).endswith("%")

    def format_value(value: float) -> str:
        return f"{100 * value:+.2f}" if is_percentage else f"{value:+.4g}"

    text = format_value(variant.difference.mean)
    if is_percentage:
        text += " points"
    if variant.difference.interval is not None and variant.verdict != "no interval":
        lower, upper = variant.difference.interval
        text += f" ({format_value(lower)} to {format_value(upper)})"
    return text


def _format_time(variant: VariantResult) -> str:
    if variant.training_seconds is None:
        return ""
    text = f"{variant.training_seconds:,.1f} s"
    return text if variant.time_ratio is None else f"{text} ({variant.time_ratio:.2f}×)"

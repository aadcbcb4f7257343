"""`nflkit.compare`, the comparison of runs, stages or sweep settings, paired by seed.

A stage is one `Trainer.fit` of a run, and a record is its configuration and final metrics. A repetition is a
seed and a cross-validation fold. A variant is a group of records that differ only in their repetition. One
variant is the baseline, and the others are the candidates.

The metric is averaged over the folds of each seed. With `d` the differences between a candidate and the
baseline on their `n` shared seeds, the interval is `mean(d) ± t(0.975, n - 1) · std(d) / √n`. The verdict is
"better" or "worse" only if the interval excludes 0.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from nflkit.exceptions import InputError, SettingError, StorageError
from nflkit.model_selection.paired_difference import PairedDifference, compute_paired_difference
from nflkit.reports import comparability
from nflkit.reports.metric_selection import Mode, infer_mode, is_test_metric, select_validation_metric
from nflkit.reports.variants import Repetition, StageRecord, Variant, group_variants, read_stage_records
from nflkit.utils.validation import format_list, require, require_choice

Verdict = Literal["baseline", "better", "worse", "within noise", "no interval", "unpaired", "different data"]
Records = Mapping[Repetition, StageRecord]
MAX_LISTED_ITEMS = 8
ROUNDING_TOLERANCE = 1e-6  # relative, since metrics are logged as float32


@dataclass(frozen=True)
class VariantResult:
    """The results of one configuration over its seeds.

    Attributes:
        name: The directory, stage and swept settings that distinguish the variant.
        seeds: The seeds that have a finite value of the metric.
        mean: The metric's mean over `seeds`.
        std: Its sample standard deviation, or None for one seed.
        training_seconds: The mean training time, or None if it was not recorded.
        verdict: The outcome against the baseline.
        difference: This variant minus the baseline over their shared seeds, if they can be paired.
        time_ratio: The training time divided by the baseline's, over their shared seeds.
    """

    name: str
    seeds: list[int]
    mean: float
    std: float | None
    training_seconds: float | None
    verdict: Verdict
    difference: PairedDifference | None = None
    time_ratio: float | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        metric: The name of the compared metric.
        mode: "min" if lower values are better, and "max" if higher ones are.
        variants: The baseline, followed by the other variants.
        notes: Sentences that name what was omitted, and any limits of the comparison.
    """

    metric: str
    mode: Mode
    variants: list[VariantResult]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare(
    *runs: str | Path,
    metric: str | None = None,
    mode: Mode | None = None,
    baseline: str | None = None,
    stage: str | None = None,
) -> Comparison:
    """Compare runs, the stages of a run, or the settings of a sweep. This is `nflkit compare`.

    Stages that differ only in their seed are one variant. Each variant is compared with the baseline on the
    seeds that both have, with a 95% Student's t interval.

    Args:
        *runs: One or more directories that `nflkit.fit` wrote. They need not have finished.
        metric: The final metric to compare. Defaults to a validation metric, and never to a test metric.
        mode: "min" if lower values of `metric` are better, or "max". Defaults to what its name implies.
        baseline: The name of the variant to compare the others with. Defaults to the first.
        stage: The only stage to compare. Defaults to all stages.

    Returns:
        The `metric`, its `mode`, the `variants` with the baseline first, and `notes` on what was omitted.
            A variant has `name`, `seeds`, `mean`, `std`, `difference`, `verdict`, `training_seconds` and
            `time_ratio`.

    Raises:
        StorageError: If a directory holds no readable run, or fewer than two stages have finished in all.
        SettingError: If `metric`, `mode`, `baseline` or `stage` is invalid, or has no default for these runs.

    Examples:
        >>> import nflkit
        >>> overrides = {
        ...     "model.network": "mlp",
        ...     "callbacks": None,
        ...     "data.val_fraction": 0.2,
        ...     "trainer": {"max_epochs": 1, "accelerator": "cpu"},
        ...     "sweep": {"model.lr": [0, 0.01], "seed_everything": [0, 1]},
        ... }
        >>> sweep = nflkit.fit("certify_table", "compared_sweep", overrides, jobs=1)
        >>> baseline, candidate = nflkit.compare(sweep.path).variants
        >>> candidate.name, candidate.difference.pair_count
        ('model.lr=0.01', 2)
    """
    records, notes = _read_records(runs, stage)
    metric = _resolve_metric(records, metric)
    mode = _resolve_mode(metric, mode)
    variants = group_variants(records)
    notes += _describe_missing_values(variants, metric)
    records_by_variant = _select_measured_records(variants, metric)
    if baseline is None:
        baseline = next(iter(records_by_variant))
    require_choice(baseline, records_by_variant, "baseline")

    baseline_records = records_by_variant.pop(baseline)
    results = [_summarize_variant(baseline, baseline_records, metric, "baseline")]
    for name, candidate_records in records_by_variant.items():
        results.append(_compare_variant(name, baseline_records, candidate_records, metric, mode))
        notes += _describe_mismatches(name, baseline_records, candidate_records, metric)
    notes += _describe_limits(records, metric)
    return Comparison(metric, mode, results, notes)


def try_compare(directory: Path) -> Comparison | None:
    """Return the default comparison within `directory`, or None if it has nothing to compare."""
    try:
        comparison = compare(directory)
    except InputError:
        return None
    has_several_results = len(comparison.variants) > 1 or len(comparison.variants[0].seeds) > 1
    return comparison if has_several_results else None


def _read_records(runs: Sequence[str | Path], stage: str | None) -> tuple[list[StageRecord], list[str]]:
    """Return the finished stages of `runs`, and a note on any that are not finished."""
    require(bool(runs), "runs", "expected at least one directory, got none.")
    paths = [Path(run).expanduser() for run in runs]
    directories = {path.resolve(): path for path in paths}.values()  # without duplicates
    records = []
    omissions = []
    for directory in directories:
        finished, omitted = read_stage_records(directory)
        records += finished
        omissions += omitted
    notes = [f"Omitted: {format_list(omissions, MAX_LISTED_ITEMS)}."] if omissions else []
    if stage is not None and records:
        require_choice(stage, dict.fromkeys(record.stage for record in records), "stage")
        records = [record for record in records if record.stage == stage]
    if len(records) < 2:
        problem = (
            f"A comparison needs at least 2 finished stages or trials, got {len(records)} in "
            f"{format_list(paths, MAX_LISTED_ITEMS)}. Pass another run's directory, or a sweep's."
        )
        raise StorageError(" ".join([problem, *notes]))
    return records, notes


def _resolve_metric(records: Sequence[StageRecord], metric: str | None) -> str:
    """Validate `metric`. Its default is a validation metric, preferably one that all records have."""
    logged_metrics = sorted({name for record in records for name in record.metrics})
    if metric is None:
        shared_metrics = set(logged_metrics).intersection(*(record.metrics for record in records))
        metric = select_validation_metric(shared_metrics) or select_validation_metric(logged_metrics)
    if metric is None:
        raise SettingError(
            "metric",
            "has no default, because the runs logged no validation metric. Train with validation data, or "
            f"choose from: {', '.join(logged_metrics) or 'none'}.",
        )
    require_choice(metric, logged_metrics, "metric")
    return metric


def _resolve_mode(metric: str, mode: Mode | None) -> Mode:
    mode = mode or infer_mode(metric)
    if mode is None:
        raise SettingError("mode", f"has no default for {metric!r}. Pass 'min' if lower is better, or 'max'.")
    require_choice(mode, ("min", "max"), "mode")
    return mode


def _has_value(record: StageRecord, metric: str) -> bool:
    return math.isfinite(record.metrics.get(metric, math.nan))


def _select_measured_records(variants: Mapping[str, Variant], metric: str) -> dict[str, Records]:
    """Return the records that have a finite `metric`, for each variant that has any."""
    records_by_variant: dict[str, Records] = {}
    for name, variant in variants.items():
        records = {key: record for key, record in variant.records.items() if _has_value(record, metric)}
        if records:
            records_by_variant[name] = records
    require(
        bool(records_by_variant), "metric", f"{metric!r} is not finite in any run. Choose another metric."
    )
    return records_by_variant


def _average_folds(records: Records, repetitions: Iterable[Repetition], metric: str) -> list[float]:
    """Return one value for each seed, in ascending order of seed. Folds are not independent repetitions."""
    values_by_seed = defaultdict(list)
    for repetition in sorted(repetitions):
        values_by_seed[repetition.seed].append(records[repetition].metrics[metric])
    return [fmean(values) for values in values_by_seed.values()]


def _average_time(records: Records, repetitions: Iterable[Repetition]) -> float | None:
    times = [records[repetition].training_seconds for repetition in repetitions]
    recorded_times = [seconds for seconds in times if seconds is not None]
    return fmean(recorded_times) if recorded_times else None


def _summarize_variant(
    name: str,
    records: Records,
    metric: str,
    verdict: Verdict,
    difference: PairedDifference | None = None,
    time_ratio: float | None = None,
) -> VariantResult:
    values = _average_folds(records, records.keys(), metric)
    return VariantResult(
        name=name,
        seeds=sorted({repetition.seed for repetition in records}),
        mean=fmean(values),
        std=stdev(values) if len(values) > 1 else None,
        training_seconds=_average_time(records, records.keys()),
        verdict=verdict,
        difference=difference,
        time_ratio=time_ratio,
    )


def _compare_variant(
    name: str, baseline: Records, candidate: Records, metric: str, mode: Mode
) -> VariantResult:
    """Summarize `candidate`, with its difference from `baseline` if they share their data and a seed."""
    if comparability.has_different_data(*_select_representative_records(baseline, candidate), metric):
        return _summarize_variant(name, candidate, metric, "different data")
    shared_repetitions = baseline.keys() & candidate.keys()
    if not shared_repetitions:
        return _summarize_variant(name, candidate, metric, "unpaired")
    baseline_values = _average_folds(baseline, shared_repetitions, metric)
    candidate_values = _average_folds(candidate, shared_repetitions, metric)
    difference = compute_paired_difference(baseline_values, candidate_values)
    baseline_seconds = _average_time(baseline, shared_repetitions)
    candidate_seconds = _average_time(candidate, shared_repetitions)
    time_ratio = None
    if baseline_seconds and candidate_seconds is not None:
        time_ratio = candidate_seconds / baseline_seconds
    verdict = _decide_verdict(difference, mode)
    return _summarize_variant(name, candidate, metric, verdict, difference, time_ratio)


def _select_representative_records(baseline: Records, candidate: Records) -> tuple[StageRecord, StageRecord]:
    """Return one record of each variant, of the same repetition if they share one."""
    shared_repetitions = baseline.keys() & candidate.keys()
    return baseline[min(shared_repetitions or baseline)], candidate[min(shared_repetitions or candidate)]


def _decide_verdict(difference: PairedDifference, mode: Mode) -> Verdict:
    if difference.interval is None:
        return "no interval"
    lower, upper = difference.interval
    if lower <= 0 <= upper:
        return "within noise"
    # Equal differences, as a few seeds of an accuracy can give by chance, provide no estimate of the noise.
    if math.isclose(lower, upper, rel_tol=ROUNDING_TOLERANCE, abs_tol=ROUNDING_TOLERANCE):
        return "no interval"
    is_higher = lower > 0
    return "better" if is_higher == (mode == "max") else "worse"


def _format_seeds(repetitions: Iterable[Repetition]) -> str:
    return format_list(sorted({repetition.seed for repetition in repetitions}), MAX_LISTED_ITEMS)


def _describe_missing_values(variants: Mapping[str, Variant], metric: str) -> list[str]:
    omissions = []
    for name, variant in variants.items():
        missing = [key for key, record in variant.records.items() if not _has_value(record, metric)]
        if missing:
            omissions.append(f"{name} (seed {_format_seeds(missing)})")
    if not omissions:
        return []
    return [f"Omitted for lack of a finite {metric}: {format_list(omissions, MAX_LISTED_ITEMS)}."]


def _describe_mismatches(name: str, baseline: Records, candidate: Records, metric: str) -> list[str]:
    """Describe how the seeds and the data of the variant `name` differ from the baseline's."""
    notes = []
    unpaired = baseline.keys() ^ candidate.keys()
    if unpaired:
        notes.append(f"The difference for {name} omits the unpaired seed(s) {_format_seeds(unpaired)}.")
    record_pair = _select_representative_records(baseline, candidate)
    settings = ", ".join(comparability.list_data_differences(*record_pair))
    if comparability.has_different_data(*record_pair, metric):
        cause = settings or "the files changed between the runs"
        notes.append(f"{name} was not evaluated on the baseline's data ({cause}).")
    elif settings:
        notes.append(f"{name} has other data settings ({settings}), so its evaluation examples may differ.")
    return notes


def _describe_limits(records: Sequence[StageRecord], metric: str) -> list[str]:
    """Return notes on what biases `metric` or is missing, for the comparison as a whole."""
    notes = []
    if is_test_metric(metric):
        notes.append(f"{metric} is a test metric. Choosing a setting by it makes its value optimistic.")
    mixtures = {record.stage for record in records if comparability.is_fitted_on_validation_data(record)}
    if mixtures and metric.startswith("val/"):
        notes.append(f"{', '.join(sorted(mixtures))} was fitted on validation data, so {metric} favours it.")
    if any(record.training_seconds is None for record in records):
        notes.append("Some training times are missing, because an earlier version did not record them.")
    return notes

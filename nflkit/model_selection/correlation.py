"""The correlation between a measure and the generalization gap over a set of models."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy import stats

from nflkit.utils.io import Key

MIN_MODELS = 4
RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Correlation:
    """Coefficients with 95% intervals: Fisher's for Pearson's r, percentile bootstrap for Kendall's τ."""

    model_count: Annotated[int, Key("models")]
    pearson: Annotated[float, Key("pearson")]
    pearson_interval: Annotated[list[float], Key("pearson_interval")]
    kendall: Annotated[float, Key("kendall")]
    kendall_interval: Annotated[list[float], Key("kendall_interval")]

    @classmethod
    def from_samples(cls, measures: Sequence[float], gaps: Sequence[float]) -> "Correlation | None":
        """Correlate the finite pairs. Return None for fewer than `MIN_MODELS` or a constant input."""
        pairs = np.array([measures, gaps])  # (2, models)
        is_finite = np.isfinite(pairs).all(axis=0)
        pairs = pairs[:, is_finite]
        model_count = pairs.shape[1]
        if model_count < MIN_MODELS:
            return None
        value_ranges = np.ptp(pairs, axis=1)
        if not value_ranges.all():
            return None
        pearson = stats.pearsonr(*pairs)
        return cls(
            model_count=model_count,
            pearson=float(pearson.statistic),
            pearson_interval=[float(limit) for limit in pearson.confidence_interval()],
            kendall=float(stats.kendalltau(*pairs).statistic),
            kendall_interval=_compute_kendall_interval(pairs),
        )


def _compute_kendall_interval(pairs: np.ndarray) -> list[float]:
    """Return the 95% percentile interval over the bootstrap resamples for which τ is defined."""
    # τ is NaN for a constant resample, which is common with few models. SciPy's own interval is then NaN too.
    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        result = stats.bootstrap(
            tuple(pairs),
            lambda measures, gaps: stats.kendalltau(measures, gaps).statistic,
            n_resamples=RESAMPLE_COUNT,
            paired=True,
            method="percentile",
            rng=np.random.default_rng(0),
        )
    return np.nanquantile(result.bootstrap_distribution, [0.025, 0.975]).tolist()

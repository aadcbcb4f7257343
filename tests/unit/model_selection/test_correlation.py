import numpy as np
import pytest
from scipy import stats

from nflkit.model_selection.correlation import Correlation


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model_count", [4, 27])  # with 4 models, some resamples are constant
def test_kendall_interval_matches_reference_bootstrap(model_count):
    measures, noise = np.random.default_rng(1).normal(size=(2, model_count))
    gaps = measures + noise
    resamples = np.random.default_rng(0).integers(model_count, size=(1000, model_count))
    taus = [stats.kendalltau(measures[rows], gaps[rows]).statistic for rows in resamples if np.ptp(rows)]
    actual = Correlation.from_samples(measures, gaps).kendall_interval
    assert actual == pytest.approx(np.quantile(taus, [0.025, 0.975]), abs=1e-12)

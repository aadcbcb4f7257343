import numpy as np
import pandas as pd
import pytest

from nflkit import TableData
from nflkit.certification.independence.checks import check_independence
from tests.helpers.dependence import check_data, draw_rate_drift

ROW_COUNT = 800
DATES = pd.Series(pd.date_range("2016-01-01", periods=ROW_COUNT, freq="3D"))
TIME_COLUMNS = {
    "year": DATES.dt.year,
    "fiscal_year": "FY" + DATES.dt.year.astype(str),
    "order_month": DATES.dt.year * 100 + DATES.dt.month,
    "quarter": DATES.dt.to_period("Q").astype(str),
    "term": DATES.dt.to_period("Q").dt.strftime("Q%q %Y"),
    "sold": DATES.dt.strftime("%Y-%m-%d"),
    "shipped": DATES.dt.strftime("%d/%m/%Y"),
    "logged": DATES.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
}


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def list_findings(report):
    return [(finding.kind, finding.column) for finding in report.findings]


def draw_reversed_rule(generator, **columns):
    """Return a table in time order whose rule is reversed in its second half."""
    frame = pd.DataFrame(generator.normal(size=(ROW_COUNT, 3)), columns=list("abc")).assign(**columns)
    return frame.assign(label=(frame["a"] > 0) ^ (frame.index >= ROW_COUNT // 2))


def check_frame(frame):
    return check_data(frame.drop(columns="label"), frame["label"])


@pytest.mark.parametrize("name", TIME_COLUMNS)
def test_drift_is_found_in_shuffled_frame(generator, name):
    frame = draw_reversed_rule(generator, **{name: TIME_COLUMNS[name]}).sample(frac=1, random_state=0)
    assert list_findings(check_frame(frame)) == [("drift", name)]


@pytest.mark.parametrize("name", ["year", "fiscal_year", "quarter", "term"])
def test_drift_in_shuffled_file_names_a_usable_time_column(generator, tmp_path, name):
    path = tmp_path / "train.csv"
    frame = draw_reversed_rule(generator, **{name: TIME_COLUMNS[name]}).sample(frac=1, random_state=0)
    frame.to_csv(path, index=False)
    table = TableData(path, test_fraction=0).datasets["counted"].get_table_rows()
    assert list_findings(check_independence(table)) == [("drift", name)]
    test_rows = TableData(path, time=name).datasets["test"].get_table_rows().positions
    assert frame.index[test_rows].min() > ROW_COUNT // 2


@pytest.mark.parametrize("name", TIME_COLUMNS)
def test_time_column_without_drift_raises_no_alarm(generator, name):
    frame = draw_reversed_rule(generator, **{name: TIME_COLUMNS[name]})
    assert check_frame(frame.assign(label=frame["a"] > 0)).findings == []


@pytest.mark.parametrize("name", ["birth_year", "year_built", "weight"])
def test_attribute_in_the_range_of_years_raises_no_alarm(generator, name):
    frame = draw_reversed_rule(generator, **{name: TIME_COLUMNS["year"]}).sample(frac=1, random_state=0)
    assert check_frame(frame).findings == []


@pytest.mark.parametrize("values", [["old", "new"], range(10)])
def test_coarse_contiguous_column_does_not_hide_drift(generator, values):
    frame = draw_reversed_rule(generator, site=np.repeat(values, ROW_COUNT // len(values)))
    assert list_findings(check_frame(frame)) == [("drift", None)]


def test_version_column_does_not_account_for_drifting_rate(generator):
    features, labels = draw_rate_drift(generator, ROW_COUNT)
    frame = pd.DataFrame(features).assign(app_version=np.arange(ROW_COUNT) // 20)
    assert list_findings(check_data(frame, labels)) == [("drift", None)]


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_file_sorted_by_linear_score_raises_no_alarm(generator, convert):
    features = generator.normal(size=(1500, 4))
    features = features[np.argsort(features[:, 0] + features[:, 1])]
    labels = features[:, 0] + features[:, 1] + generator.normal(size=1500) > 0
    assert check_data(convert(features), labels).findings == []


def test_feature_with_noisy_trend_does_not_hide_drift(generator):
    trend = np.linspace(0, 10, ROW_COUNT) + generator.normal(size=ROW_COUNT)
    assert list_findings(check_frame(draw_reversed_rule(generator, price=trend))) == [("drift", None)]


def test_message_for_file_order_suggests_shuffling(generator):
    (finding,) = check_frame(draw_reversed_rule(generator)).findings
    assert "sorted by a score or a category and not by time, shuffle them" in finding.format_message()

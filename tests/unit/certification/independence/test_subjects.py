import numpy as np
import pandas as pd
import pytest

from nflkit.certification.independence.report import DependentDataError, OptionNames
from tests.helpers.dependence import check_data

ROW_COUNT = 1200


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def list_columns(report):
    return [finding.column for finding in report.findings]


def draw_independent_table(generator, **columns):
    frame = pd.DataFrame(generator.normal(size=(ROW_COUNT, 4))).assign(**columns)
    return frame, (frame[0] > 0).to_numpy(int)


@pytest.mark.parametrize("format_value", [int, "m{}".format])
@pytest.mark.parametrize("rows_per_subject", [40, 100])
def test_unnamed_subjects_with_many_rows_are_found(generator, rows_per_subject, format_value):
    subjects = generator.permutation(np.repeat(np.arange(30), rows_per_subject))
    features = generator.normal(size=(30, 6))[subjects] + 0.5 * generator.normal(size=(len(subjects), 6))
    frame = pd.DataFrame(features).assign(mouse=[format_value(subject) for subject in subjects])
    assert list_columns(check_data(frame, generator.integers(2, size=30)[subjects])) == ["mouse"]


def test_category_that_determines_only_the_label_raises_no_alarm(generator):
    for _ in range(20):
        towns = generator.integers(20, size=300)
        frame = pd.DataFrame(generator.normal(size=(300, 2))).assign(town=[f"t{town}" for town in towns])
        assert check_data(frame, towns % 2).findings == []


@pytest.mark.parametrize(
    ("name", "value_count"),
    [("patient_id", 30), ("patient_id", 600), ("subject_id", 8), ("Customer No", 4), ("participant", 5)],
)
def test_named_subjects_are_found_without_correlated_labels(generator, name, value_count):
    subjects = generator.integers(value_count, size=ROW_COUNT)
    assert list_columns(check_data(*draw_independent_table(generator, **{name: subjects}))) == [name]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("subject", ["math", "art", "history"]),
        ("customer", [0, 1]),
        ("device_name", ["phone", "tablet", "laptop"]),
        ("region_id", range(12)),
        ("patient_id", range(20 * ROW_COUNT)),
    ],
)
def test_categories_and_rare_repeats_raise_no_alarm(generator, name, values):
    column = generator.choice(values, ROW_COUNT)
    assert check_data(*draw_independent_table(generator, **{name: column})).findings == []


@pytest.mark.parametrize(("rows_per_group", "expected"), [(3, ["patient_id"]), (30, []), (60, [])])
def test_declared_groups_must_contain_each_subject(generator, rows_per_group, expected):
    rows = generator.permutation(ROW_COUNT)
    frame, labels = draw_independent_table(generator, patient_id=rows // 30)
    assert list_columns(check_data(frame, labels, groups=rows // rows_per_group)) == expected


def test_message_says_when_to_assume_independence(generator):
    report = check_data(*draw_independent_table(generator, patient_id=np.arange(ROW_COUNT) % 30))
    message = str(DependentDataError(report.findings, OptionNames("groups=", None)))
    assert "assume_independent=True skips these checks, which is correct if future rows share" in message

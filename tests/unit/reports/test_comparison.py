import math

import pytest
from scipy import stats

from nflkit import SettingError, StorageError, compare
from tests.helpers.stored_runs import write_run, write_seeds

BASELINE = [0.5, 0.7, 0.9]
HIGHER = [0.52, 0.721, 0.919]  # a difference that is significant only when paired


def test_runs_are_grouped_by_configuration_and_paired_by_seed():
    runs = write_seeds("plain", BASELINE) + write_seeds("ed", HIGHER, lr=1)[::-1]
    baseline, candidate = compare(*runs).variants
    expected = stats.ttest_rel(HIGHER, BASELINE).confidence_interval()
    assert (baseline.mean, baseline.std) == pytest.approx((0.7, 0.2))
    assert candidate.difference.interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("val/accuracy", HIGHER, "better"),
        ("val/loss", HIGHER, "worse"),
        ("val/loss", [0.48, 0.679, 0.881], "better"),
        ("val/accuracy", [0.55, 0.68, 0.93], "within noise"),
        ("val/accuracy", BASELINE, "within noise"),
        ("val/accuracy", [0.6], "no interval"),
        ("val/accuracy", [0.51, 0.71, 0.91], "no interval"),
    ],
)
def test_verdict_follows_interval_and_direction(metric, values, expected):
    runs = write_seeds("plain", BASELINE, metric) + write_seeds("ed", values, metric, lr=1)
    assert compare(*runs).variants[1].verdict == expected


def test_time_ratio_is_relative_to_baseline():
    runs = write_seeds("plain", BASELINE, seconds=4) + write_seeds("ed", HIGHER, lr=1, seconds=6)
    assert compare(*runs).variants[1].time_ratio == 1.5


def test_unpaired_seed_is_omitted_from_difference_and_named():
    comparison = compare(*write_seeds("plain", BASELINE), *write_seeds("ed", HIGHER[:2], lr=1))
    assert comparison.variants[1].difference.mean == pytest.approx(0.0205)
    assert "unpaired seed(s) 2" in comparison.notes[0]


def test_variants_without_shared_seed_have_no_difference():
    runs = [write_run("a", {"val/loss": 1}), write_run("b", {"val/loss": 2}, lr=1, seed=1)]
    candidate = compare(*runs).variants[1]
    assert (candidate.verdict, candidate.difference) == ("unpaired", None)


def test_non_finite_value_is_omitted_and_named():
    comparison = compare(*write_seeds("plain", BASELINE), *write_seeds("ed", [0.6, math.nan, 0.8], lr=1))
    assert comparison.variants[1].seeds == [0, 2]
    assert "(seed 1)" in comparison.notes[0]


def test_unfinished_run_is_named():
    comparison = compare(*write_seeds("plain", BASELINE), write_run("running", None))
    assert "running/main (unfinished)" in comparison.notes[0]


def test_folds_of_one_seed_are_averaged():
    runs = []
    for lr, fold, error in [(1, 0, 0.2), (1, 1, 0.4), (2, 0, 0.1), (2, 1, 0.2)]:
        options = {"lr": lr, "data": {"folds": 2, "fold": fold}, "fingerprint": f"fold {fold}"}
        runs.append(write_run(f"{lr}-{fold}", {"fold/error": error}, **options))
    difference = compare(*runs).variants[1].difference
    assert (difference.mean, difference.pair_count) == pytest.approx((-0.15, 1))


@pytest.mark.parametrize(
    ("data", "fingerprint", "expected"),
    [
        ({"path": "other"}, "other", "different data"),
        ({"val_fraction": 0.5}, "other", "different data"),
        ({}, "changed", "different data"),
        ({"path": "copy"}, "same", "no interval"),
        ({"train_size": 10}, "other", "different data"),
        ({"max_size": 10}, "other", "no interval"),
    ],
)
def test_only_runs_on_the_same_data_are_compared(data, fingerprint, expected):
    runs = [
        write_run("a", {"val/loss": 1}),
        write_run("b", {"val/loss": 2}, data=data, fingerprint=fingerprint),
    ]
    assert compare(*runs).variants[1].verdict == expected


def test_training_set_sizes_are_comparable_by_test_metric():
    runs = write_seeds("all", BASELINE, "test/accuracy")
    runs += write_seeds("few", HIGHER, "test/accuracy", data={"train_size": 10}, fingerprint="other")
    assert compare(*runs, metric="test/accuracy").variants[1].verdict == "better"


def test_runs_with_equal_configuration_and_seed_stay_separate():
    runs = [write_run("before", {"val/loss": 1}), write_run("after", {"val/loss": 3})]
    assert [variant.name for variant in compare(*runs).variants] == ["before", "after"]


def test_baseline_is_selected_by_name():
    runs = [write_run("a", {"val/loss": 1}), write_run("b", {"val/loss": 3}, lr=1)]
    assert compare(*runs, baseline="b").variants[1].difference.mean == -2


def test_default_metric_is_one_that_all_runs_logged():
    runs = [write_run("a", {"val/loss": 1, "val/accuracy": 1}), write_run("b", {"val/loss": 3}, lr=1)]
    assert compare(*runs).metric == "val/loss"


def test_test_metric_is_not_a_default():
    with pytest.raises(SettingError, match=r"^metric: .*choose from: test/accuracy"):
        compare(*write_seeds("plain", BASELINE, "test/accuracy"))


def test_requested_test_metric_has_a_note():
    comparison = compare(*write_seeds("plain", BASELINE, "test/accuracy"), metric="test/accuracy")
    assert "is a test metric" in comparison.notes[0]


def test_metric_of_unknown_direction_needs_mode():
    runs = write_seeds("plain", BASELINE, "val/q") + write_seeds("ed", HIGHER, "val/q", lr=1)
    with pytest.raises(SettingError, match=r"^mode:"):
        compare(*runs)
    assert compare(*runs, mode="min").variants[1].verdict == "worse"


def test_run_is_not_compared_with_itself():
    run = write_run("a", {"val/loss": 1})
    with pytest.raises(StorageError, match="at least 2 finished"):
        compare(run, run.resolve())

import pytest

from nflkit.reports.metric_selection import infer_mode, select_validation_metric


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (["test/accuracy", "val/loss", "val/accuracy"], "val/accuracy"),
        (["test/return", "val/gap", "val/return", "val/return_standard_error"], "val/return"),
        (["test/pearson", "val/loss", "val/pearson"], "val/pearson"),
        (["test_acc", "valid_loss"], "valid_loss"),
        (["fold/error", "val/accuracy"], "fold/error"),
        (["test/accuracy", "fitted/accuracy", "ed/val/raw"], None),
    ],
)
def test_selected_metric_is_from_validation(metrics, expected):
    assert select_validation_metric(metrics) == expected


@pytest.mark.parametrize(
    ("metric", "expected"), [("val/dice_loss", "min"), ("val_F1", "max"), ("val/quality", None)]
)
def test_mode_follows_name(metric, expected):
    assert infer_mode(metric) == expected

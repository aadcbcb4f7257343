from nflkit.reports.curves import plot_curves
from nflkit.reports.sweep_figures import plot_settings


def create_rows(*metrics):
    return [{"settings": {"model.lr": lr}, "stages": {"main": row}} for lr, row in enumerate(metrics)]


def test_settings_are_plotted_against_validation_metric():
    rows = create_rows({"val/loss": 2, "test/accuracy": 0.1}, {"val/loss": 3, "test/accuracy": 0.2})
    [axes] = plot_settings(rows).axes
    assert axes.get_ylabel() == "val/loss"
    assert list(axes.lines[0].get_ydata()) == [2, 3]


def test_settings_are_not_plotted_without_validation_metric():
    assert plot_settings(create_rows({"test/accuracy": 0.1}, {"test/accuracy": 0.2})) is None


def test_curves_of_several_trials_omit_test_metrics():
    curves = {"val_loss": {0: 1, 1: 2}, "test_loss": {0: 1, 1: 2}}
    figure = plot_curves({"trial-0": curves, "trial-1": curves})
    assert [axes.get_title() for axes in figure.axes] == ["val_loss"]

"""Figure 8 of Goldblum et al. (2024): one degree-penalized polynomial model across all sample sizes.

Polynomials are fitted to noisy samples of three target functions. Degree 2 suits small samples, and degree 10
large ones. The study compares both with a degree-10 model whose Tikhonov penalty, of strength `alpha`, grows
with each coefficient's degree, so that it is flexible but prefers low degrees.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nflkit.model_selection.polynomial_regression import DegreePenalizedRegressor
from nflkit.probes.study import Study
from nflkit.utils.plotting import add_legend, create_panels
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.validation import require

SAMPLE_SIZES = (12, 20, 35, 60, 100, 300, 1000)
NOISE_STD = 0.1
TEST_POINT_COUNT = 201
# Each target function with the paper's alpha for it.
TARGETS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "cos(3πx/2)": (lambda x: np.cos(1.5 * np.pi * x), 0.01),
    "x²": (np.square, 0.01),
    "−36x + 49x⁵ − 14x⁷ + x¹⁰": (lambda x: -36 * x + 49 * x**5 - 14 * x**7 + x**10, 0.001),
}


def study(repeats: int = 100, seed: int = 0, track: ProgressTracker = iterate_without_progress) -> Study:
    """Measure the mean squared error against the noiseless targets on [0, 1] over `repeats` training sets."""
    require(repeats > 0, "repeats", f"must be at least 1, got {repeats}.")
    generator = np.random.default_rng(seed)
    errors: dict[str, Any] = {name: {} for name in TARGETS}
    for name, sample_size in track(list(product(TARGETS, SAMPLE_SIZES)), "Fitting"):
        target, alpha = TARGETS[name]
        inputs = generator.uniform(size=(repeats, sample_size, 1))
        noise = NOISE_STD * generator.normal(size=(repeats, sample_size))
        labels = target(inputs[..., 0]) + noise
        regressors = {
            "degree 2": DegreePenalizedRegressor(degree=2, alpha=0),
            "degree 10": DegreePenalizedRegressor(degree=10, alpha=0),
            "degree 10, penalized": DegreePenalizedRegressor(degree=10, alpha=alpha),
        }
        for learner, regressor in regressors.items():
            error = _compute_test_error(regressor, inputs, labels, target)
            errors[name].setdefault(learner, []).append(error)

    findings = [f"Mean squared error with {SAMPLE_SIZES[0]} and with {SAMPLE_SIZES[-1]:,} examples:"]
    for name, curves in errors.items():
        findings.append(name)
        for learner, curve in curves.items():
            findings.append(f"  {learner:22}{curve[0]:10.2g}{curve[-1]:10.2g}")
    result = {"sizes": SAMPLE_SIZES, "repeats": repeats, "mean_squared_error": errors}
    return Study(result, {"polynomial": _plot_errors(errors)}, findings)


def _compute_test_error(
    regressor: DegreePenalizedRegressor,
    inputs: np.ndarray,
    labels: np.ndarray,
    target: Callable[[np.ndarray], np.ndarray],
) -> float:
    """Fit `regressor` to each training set, and return its mean squared error on a grid over [0, 1].

    Args:
        regressor: The model to fit.
        inputs: Training inputs of shape `(repeats, sample_size, 1)`.
        labels: Noisy labels of shape `(repeats, sample_size)`.
        target: The noiseless function.
    """
    grid = np.linspace(0, 1, TEST_POINT_COUNT)
    predictions = []
    for train_inputs, train_labels in zip(inputs, labels, strict=True):
        regressor.fit(train_inputs, train_labels)
        predictions.append(regressor.predict(grid[:, None]))
    residuals = np.array(predictions) - target(grid)
    return float(np.square(residuals).mean())


def _plot_errors(errors: dict[str, dict[str, list[float]]]) -> Figure:
    figure, panels = create_panels(len(errors))
    for axes, (name, curves) in zip(panels, errors.items(), strict=True):
        for learner, curve in curves.items():
            axes.loglog(SAMPLE_SIZES, curve, marker=".", label=learner)
        axes.set(title=name, xlabel="training examples", ylabel="mean squared error", ylim=(2e-5, 1e2))
    add_legend(panels[0])
    return figure

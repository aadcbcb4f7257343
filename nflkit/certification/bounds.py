"""Upper bounds on the risk of a classifier that has a prefix-free code of `bits` bits.

The risk is the expected loss on new data, and `mean` is the mean loss on the examples. By Kraft's inequality
the values 2^−bits sum to at most 1, so a union bound gives each classifier the failure probability δ·2^−bits.
Its negative logarithm, `bits·ln 2 + ln(1/δ)`, is the complexity in nats. Argument names follow the formulas.

Each holds with probability 1 − δ over n independent examples, for all such classifiers at once.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import betainccinv, logsumexp, rel_entr
from scipy.stats import binom

from nflkit.utils.validation import require

BISECTION_STEPS = 55  # more than the 53 bits of a float64 mantissa
# A binomial tail below MIN_DIRECT_TAIL is summed in log space. It is about 230 nats, so it cannot reach the
# threshold unless the complexity exceeds MIN_LOG_SPACE_NATS.
MIN_DIRECT_TAIL = 1e-100
MIN_LOG_SPACE_NATS = 200
CATONI_GRID_RATIO = 1.05
CATONI_MAX_LAMBDA_PER_EXAMPLE = 100
BET_COUNT = 16
BETTING_RESOLUTION = 2**16  # losses are rounded up to this many levels, which limits the cost of a bisection


def _bisect_upper_limit(predicate: Callable[[float], bool], low: float) -> float:
    """Bisect `[low, 1]` for the point where `predicate` becomes false, and round up."""
    high = 1.0
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if middle < 1 and predicate(middle):
            low = middle
        else:
            high = middle
    return high


def _compute_complexity_nats(n: int, bits: float, delta: float) -> float:
    require(n > 0 and n == int(n), "n", f"must be an integer of at least 1, got {n}.")
    require(0 <= bits < math.inf, "bits", f"must be finite and at least 0, got {bits}.")
    require(0 < delta < 1, "delta", f"must be in the open interval (0, 1), got {delta}.")
    return bits * math.log(2) - math.log(delta)


def occam_bound(errors: int, n: int, bits: float, delta: float = 0.05) -> float:
    """Compute an upper bound on the risk of a classifier that has a prefix-free code of `bits` bits.

    With `bits=0`, this is the Clopper–Pearson bound for a held-out set.

    Args:
        errors: Number of misclassified examples, an integer from 0 to `n`.
        n: Number of independent examples, an integer of at least 1.
        bits: Code length of the classifier in bits, finite and at least 0.
        delta: Probability that the bound fails, in the open interval (0, 1).

    Returns:
        The largest risk p in [0, 1] with `BinomialCDF(errors; n, p) ≥ delta · 2^−bits`.

    Raises:
        InputError: If an argument is outside its range.

    Examples:
        >>> import nflkit
        >>> round(nflkit.occam_bound(errors=0, n=1000, bits=100), 4)
        0.0698
    """
    nats = _compute_complexity_nats(n, bits, delta)
    require(
        0 <= errors <= n and errors == int(errors),
        "errors",
        f"must be an integer from 0 to n = {n}, got {errors}.",
    )
    # Terms decay fast below the mean. As σ ≤ √n / 2, those omitted are over 40 σ lower, and negligible.
    term_count = 20 * math.isqrt(int(n)) + 100
    error_counts = np.arange(max(0, errors - term_count), errors + 1)

    def is_feasible(risk: float) -> bool:
        tail = binom.cdf(errors, n, risk)
        if tail > MIN_DIRECT_TAIL:
            return math.log(tail) >= -nats
        return nats > MIN_LOG_SPACE_NATS and logsumexp(binom.logpmf(error_counts, n, risk)) >= -nats

    return _bisect_upper_limit(is_feasible, 0.0)


def compute_kl_bound(mean: float, n: int, bits: float, delta: float) -> float:
    """Compute the Chernoff (KL) bound, which also holds for any loss in [0, 1] and stratified sampling."""
    max_divergence = _compute_complexity_nats(n, bits, delta) / n
    return _bisect_upper_limit(
        lambda risk: rel_entr(mean, risk) + rel_entr(1 - mean, 1 - risk) <= max_divergence, mean
    )


def compute_catoni_bound(mean: float, n: int, bits: float, delta: float) -> float:
    """Compute Theorem 1.2.6 of Catoni (2007) at the best λ = 1.05^j, with a penalty of `ln (j+1)(j+2)`."""
    grid_size = math.ceil(math.log(CATONI_MAX_LAMBDA_PER_EXAMPLE * n, CATONI_GRID_RATIO))
    j = np.arange(grid_size)
    lambdas = CATONI_GRID_RATIO**j
    exponents = lambdas * mean + _compute_complexity_nats(n, bits, delta) + np.log((j + 1) * (j + 2))
    risk_bounds = np.expm1(-exponents / n) / np.expm1(-lambdas / n)
    return min(1.0, float(risk_bounds.min()))


def compute_mcallester_bound(mean: float, n: int, bits: float, delta: float) -> float:
    """Compute McAllester's bound, `mean + √((nats + ln n + 2) / (2n − 1))`, for the empirical risk `mean`."""
    nats = _compute_complexity_nats(n, bits, delta) + math.log(n) + 2
    return min(1.0, mean + math.sqrt(nats / (2 * n - 1)))


def compute_finite_hypothesis_bound(mean: float, n: int, bits: float, delta: float) -> float:
    """Compute `mean + √(nats / 2n)`, which is Equation 3 of Goldblum et al. (2024)."""
    return min(1.0, mean + math.sqrt(_compute_complexity_nats(n, bits, delta) / (2 * n)))


def compute_log_loss_range(class_count: int, smoothing: float) -> tuple[float, float]:
    """Return the minimum and maximum log loss of `(1 − smoothing) · p + smoothing / class_count`."""
    return -math.log(1 - smoothing + smoothing / class_count), -math.log(smoothing / class_count)


def compute_clopper_pearson_bound(errors: int, n: int, delta: float) -> float:
    """Compute `occam_bound` with `bits=0` in closed form. It is 1 if `n` is 0."""
    if errors == n:
        return 1.0
    return float(betainccinv(errors + 1, n - errors, delta))


def compute_betting_bound(losses: np.ndarray, delta: float) -> float:
    """Bound the expectation of independent `losses` in [0, 1], more tightly the lower their variance is.

    If the expectation is `risk`, the product of `1 − bet + bet · (1 − loss) / (1 − risk)` over the losses has
    expectation 1 for any `bet` in [0, 1], and so has its mean over a fixed grid of bets. By Markov's
    inequality, that mean reaches `1 / delta` with probability at most `delta`. It increases with `risk`.

    Returns:
        The largest risk at which the mean is below `1 / delta`, or 1 if `losses` is empty. It does not depend
        on the order of `losses`.
    """
    if len(losses) == 0:
        return 1.0
    nats = _compute_complexity_nats(len(losses), 0, delta)
    rounded_losses = np.ceil(losses * BETTING_RESOLUTION) / BETTING_RESOLUTION
    values, counts = np.unique(rounded_losses, return_counts=True)
    min_bet = min(1.0, math.sqrt(2 * nats / len(losses)))  # optimal at the maximum variance
    bets = np.geomspace(min_bet, 1.0, BET_COUNT)[:, None]

    def is_feasible(risk: float) -> bool:
        factors = 1 - bets + bets * (1 - values) / (1 - risk)
        with np.errstate(divide="ignore"):
            log_factors = np.log(factors)
        log_products = (log_factors * counts).sum(axis=1)
        return np.logaddexp.reduce(log_products) - math.log(BET_COUNT) < nats

    return _bisect_upper_limit(is_feasible, 0.0)

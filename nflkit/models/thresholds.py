"""A fixed feature map for tabular inputs: thresholds, ramps, Gaussians and their products.

A linear classifier on these features, the head, can represent nonlinear functions of the columns. A rank is a
numeric value's quantile in the training data, scaled to [-1, 1]. Each rank `x` is expanded into steps
`x > cut`, ramps `relu(±(x - knot))` and Gaussians `exp(-rate · (x - knot)²)`.

An interaction is the product of two or three factors. Each factor is a Gaussian or a sigmoid of
`sharpness · (x - centre)` for one input. The factors are drawn from a fixed random stream, so they are the
same on every machine.
"""

import torch
from torch import Tensor, nn

from nflkit.utils import portable_rng

# Stored heads depend on all of these values.
MAX_BASIS_FUNCTIONS = 4096
BASIS_FUNCTIONS_PER_BIN = 1.5  # an estimate, which includes the ramps and Gaussians
BIN_COUNTS = (64, 32, 16, 8, 4, 2)
MAX_KNOT_INTERVALS = 8
GAUSSIAN_DECAY_RATES = (3, 12)
MAX_INTERACTIONS = 1500
INTERACTIONS_PER_PAIR = 250  # per ordered pair of inputs
FACTOR_COUNT = 3
NUMERIC_SAMPLING_WEIGHT = 5  # relative to an indicator
CENTRE_COUNT = 64
GAUSSIAN_SHARPNESS_MEAN = 2.7
GAUSSIAN_SHARPNESS_STD = 0.9
SIGMOID_SHARPNESS = 12.5
INTERACTION_GAIN = 2
# Lower limits that avoid subnormal numbers, which are slow on CPUs.
MIN_LOG_GAUSSIAN = -20
MIN_SIGMOID_PRODUCT = 1e-9


class Thresholds(nn.Module):
    """Takes `(n, input_count)` rows: `numeric_count` ranks in [-1, 1], followed by 0/1 indicators.

    It has no trainable parameters.

    Args:
        input_count: Number of input features.
        numeric_count: Number of leading features that are ranks.

    Attributes:
        cuts: Positions of the step functions of each rank.
        knots: Positions of the ramps and Gaussians of each rank.
        factors: Input index of each factor of an interaction, of shape `(3, interactions)`.
        centres: Centre of each factor, of the same shape.
        sharpness: Inverse width of each factor, of the same shape. 0 disables a factor.
    """

    cuts: Tensor
    knots: Tensor
    factors: Tensor
    centres: Tensor
    sharpness: Tensor

    def __init__(self, input_count: int, numeric_count: int) -> None:
        super().__init__()
        self.numeric_count = numeric_count
        bin_count = _choose_bin_count(numeric_count)
        self.register_buffer("cuts", _create_interior_points(bin_count))
        self.register_buffer("knots", _create_interior_points(min(MAX_KNOT_INTERVALS, bin_count // 2)))

        # The first half of the interactions are products of Gaussians, and the rest products of sigmoids.
        pair_count = input_count * (input_count - 1)
        interaction_count = min(MAX_INTERACTIONS, INTERACTIONS_PER_PAIR * pair_count)
        self.gaussian_count = interaction_count // 2
        is_gaussian = torch.arange(interaction_count) < self.gaussian_count
        factors = _draw_factors(input_count, numeric_count, interaction_count)
        is_indicator = factors >= numeric_count
        self.register_buffer("factors", factors)
        self.register_buffer("centres", _draw_centres(is_gaussian, is_indicator))
        self.register_buffer("sharpness", _draw_sharpness(is_gaussian, is_indicator))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return `(n, features)`: the inputs, the basis functions of each rank, and the interactions."""
        ranks = inputs[:, : self.numeric_count, None]
        offsets = ranks - self.knots  # (n, ranks, knots)
        steps = (ranks > self.cuts).to(inputs)
        ramps = [offsets.relu(), (-offsets).relu()]
        gaussians = [(-rate * offsets.square()).exp() for rate in GAUSSIAN_DECAY_RATES]
        bases = [basis.flatten(1) for basis in (steps, *ramps, *gaussians)]
        return torch.cat([inputs, *bases, self._compute_interactions(inputs)], dim=1)

    def _compute_interactions(self, inputs: Tensor) -> Tensor:
        """Return the product of each interaction's factors, of shape `(n, interactions)`."""
        factor_inputs = inputs.T.contiguous()[self.factors]  # (3, interactions, n)
        distances = factor_inputs.sub_(self.centres[..., None]).mul_(self.sharpness[..., None])
        gaussian_distances, sigmoid_distances = distances.tensor_split([self.gaussian_count], dim=1)

        log_gaussians = -gaussian_distances.square().sum(dim=0)
        gaussian_products = log_gaussians.clamp(min=MIN_LOG_GAUSSIAN).exp()
        is_enabled = self.sharpness[:, self.gaussian_count :, None] != 0
        sigmoids = torch.where(is_enabled, sigmoid_distances.sigmoid(), 1)
        sigmoid_products = sigmoids.prod(dim=0).clamp(min=MIN_SIGMOID_PRODUCT)
        return INTERACTION_GAIN * torch.cat([gaussian_products, sigmoid_products]).T


def _choose_bin_count(numeric_count: int) -> int:
    """Give wide tables fewer bins per column, so that memory grows no faster than the table."""
    for bin_count in BIN_COUNTS:
        if BASIS_FUNCTIONS_PER_BIN * bin_count * numeric_count <= MAX_BASIS_FUNCTIONS:
            return bin_count
    return BIN_COUNTS[-1]


def _create_interior_points(interval_count: int) -> Tensor:
    """Return the points that divide [-1, 1] into `interval_count` equal intervals."""
    return torch.linspace(-1, 1, interval_count + 1)[1:-1].clone()


def _draw_factors(input_count: int, numeric_count: int, interaction_count: int) -> Tensor:
    """Draw `(3, interactions)` input indices, among which ranks are more frequent than indicators."""
    input_indices = torch.arange(input_count)
    weights = torch.where(input_indices < numeric_count, NUMERIC_SAMPLING_WEIGHT, 1)
    population = input_indices.repeat_interleave(weights)
    draws = portable_rng.draw_integers(
        "thresholds/factors", FACTOR_COUNT * interaction_count, len(population)
    )
    return population[draws].view(FACTOR_COUNT, interaction_count)


def _draw_centres(is_gaussian: Tensor, is_indicator: Tensor) -> Tensor:
    """Draw `(3, interactions)` centres in (-1, 1). An indicator's factor approximates its own value."""
    draws = portable_rng.draw_integers("thresholds/centres", is_indicator.numel(), CENTRE_COUNT)
    rank_centres = (2 * draws.view(is_indicator.shape) + 1) / CENTRE_COUNT - 1
    indicator_centres = torch.where(is_gaussian, 1.0, 0.5)
    return torch.where(is_indicator, indicator_centres, rank_centres)


def _draw_sharpness(is_gaussian: Tensor, is_indicator: Tensor) -> Tensor:
    """Draw `(3, interactions)` inverse widths. A sigmoid with a negative value is decreasing."""
    signs = portable_rng.draw_signs("thresholds/sharpness", *is_indicator.shape)
    gaussian_sharpness = GAUSSIAN_SHARPNESS_MEAN + GAUSSIAN_SHARPNESS_STD * signs
    rank_sharpness = torch.where(is_gaussian, gaussian_sharpness, SIGMOID_SHARPNESS * signs)
    sharpness = torch.where(is_indicator, SIGMOID_SHARPNESS, rank_sharpness)
    sharpness[-1, ::2] = 0  # every second interaction has only two factors
    return sharpness

"""A fixed image feature extractor without trainable parameters, after Bruna and Mallat (2013).

Groups of non-negative feature maps are averaged over Gaussian windows. Each of the thousands of features is
the logarithm of either a map's ratio to the mean of its group in one window, or of that mean.

With wavelets `ψ`, the first-order maps are `|x * ψ|` and the second-order maps are `||x * ψ| * ψ'|`. Further
groups describe gradient orientation, intensity, texture and colour. The windows are one global window, a
coarse grid and a fine grid. A head is a linear classifier on these features.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_SIDE = 32
CHUNK_SIZE = 32  # the feature maps of one chunk fit in the CPU cache
ACCELERATOR_CHUNK_SIZE = 1024
LOG_EPSILON = 5e-4  # added before each logarithm; about 1/8 of an 8-bit grey level

# Stored heads depend on all of the following values.
HUE_COUNT = 8
DIRECTION_COUNT = 12
# Centres and half-widths of the triangular intensity bins.
GREY_LEVELS = (0.0, 0.1, 0.3, 0.55, 0.8, 1.0)
GREY_WIDTHS = (0.04, 0.1, 0.2, 0.25, 0.25, 0.2)
# Gains that set the magnitude of a group of maps relative to LOG_EPSILON.
NORMALIZED_EDGE_GAIN = 0.03
INTENSITY_GAIN = 0.1
TEXTURE_GAIN = 0.1
HUE_GAIN = 0.3
# Offsets of the divisors, which keep noise in flat or dark regions from being amplified.
EDGE_OFFSET = 0.004
GRADIENT_OFFSET = 0.05
CONTRAST_OFFSET = 0.05
HIGHLIGHT_OFFSET = 0.01
MIN_ORIENTATION_COSINE = 0.85  # a gradient counts for the directions within about 32° of it
SMOOTHNESS_DECAY_RATES = (4, 10, 25)
# Grey levels from which a pixel is fully counted as not black, and as not dark.
BLACK_LEVEL = 0.02
DARK_LEVEL = 0.1
# Windows per side of the two pooling grids.
COARSE_GRID_SIZE = 3
FINE_GRID_SIZE = 7
WINDOW_STD = 0.42  # relative to the spacing of the windows
MAX_WINDOW_STD = 0.3  # relative to the side of the image


class _MapGroup(NamedTuple):
    """Non-negative `(n, maps, height, width)` maps, and whether to pool them over the fine grid too."""

    maps: Tensor
    use_fine_grid: bool = True


class Scattering(nn.Module):
    """Takes `(n, 1 or 3, height, width)` images in [0, 1]. Sides above `MAX_SIDE` are downscaled to it.

    Attributes:
        fine: Morlet wavelets of shape `(8, 1, 5, 5)`: the real and imaginary parts at 4 angles.
        broad: Morlet wavelets of a lower frequency, of shape `(8, 1, 7, 7)`.
        hues: Unit vectors in the plane of opponent colours, of shape `(HUE_COUNT, 2)`.
        directions: Unit vectors of the gradient orientation bins, of shape `(DIRECTION_COUNT, 2)`.
        greys: Centres and half-widths of the intensity bins, of shape `(2, levels, 1, 1)`.
    """

    fine: Tensor
    broad: Tensor
    hues: Tensor
    directions: Tensor
    greys: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(
            "fine", _create_morlet_wavelets(radius=2, sigma=0.8, frequency=3 * math.pi / 4, slant=0.5)
        )
        self.register_buffer("broad", _create_morlet_wavelets(radius=3, sigma=1.4, frequency=1.2, slant=0.6))
        self.register_buffer("hues", _create_unit_vectors(HUE_COUNT))
        self.register_buffer("directions", _create_unit_vectors(DIRECTION_COUNT))
        self.register_buffer("greys", torch.tensor([GREY_LEVELS, GREY_WIDTHS])[..., None, None])

    def forward(self, images: Tensor) -> Tensor:
        """Return features of shape `(n, features)`. Their number depends only on the channel count."""
        if max(images.shape[2:]) > MAX_SIDE:
            size = [min(side, MAX_SIDE) for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        chunk_size = CHUNK_SIZE if images.is_cpu else ACCELERATOR_CHUNK_SIZE
        chunks = images.contiguous().split(chunk_size)
        return torch.cat([self._compute_features(chunk) for chunk in chunks])

    def _compute_features(self, images: Tensor) -> Tensor:
        """Return the features of the global window, then those of the coarse grid and of the fine grid."""
        global_features = []
        coarse_features = []
        fine_features = []
        fine_grid_start = 1 + COARSE_GRID_SIZE**2
        for maps, use_fine_grid in self._generate_map_groups(images):
            features = _pool_log_ratios(maps, use_fine_grid)
            global_features.append(features[..., 0])
            coarse_features.append(features[..., 1:fine_grid_start].flatten(1))
            fine_features.append(features[..., fine_grid_start:].flatten(1))
        return torch.cat([*global_features, *coarse_features, *fine_features], dim=1)

    def _generate_map_groups(self, images: Tensor) -> Iterator[_MapGroup]:
        """Yield the groups one at a time, so that each can be pooled and freed before the next."""
        grey = images.mean(dim=1, keepdim=True)
        padded_grey = F.pad(grey, (1, 1, 1, 1), mode="replicate")
        yield from self._generate_wavelet_groups(grey)
        yield _MapGroup(self._compute_orientation_bins(padded_grey))
        yield _MapGroup(INTENSITY_GAIN * self._compute_intensity_bins(grey))
        yield _MapGroup(TEXTURE_GAIN * _compute_texture_maps(grey, padded_grey))
        if images.shape[1] == 3:
            yield from self._generate_colour_groups(images)

    def _generate_wavelet_groups(self, grey: Tensor) -> Iterator[_MapGroup]:
        """Yield the first- and second-order scattering coefficients of `(n, 1, height, width)` images."""
        fine_response = _apply_wavelets(grey, self.fine)
        medium_response = _apply_wavelets(grey, self.broad)
        coarse_response = _apply_wavelets(_downsample_maps(grey), self.broad)
        edges = torch.cat([_compute_modulus(fine_response), _compute_modulus(medium_response)], dim=1)
        downsampled_edges = _downsample_maps(edges)
        first_order = torch.cat([downsampled_edges, _compute_modulus(coarse_response)], dim=1)
        yield _MapGroup(first_order)

        # The polarity of edges and lines, which the modulus discards.
        for response in (medium_response, coarse_response):
            yield _MapGroup(torch.cat([response, -response], dim=1).relu_())

        # Each edge's strength relative to the mean over the angles, which is independent of contrast.
        edges_by_scale = edges.unflatten(1, (2, -1))  # (n, scales, angles, height, width)
        mean_edges = edges_by_scale.mean(dim=2, keepdim=True)
        normalized_edges = NORMALIZED_EDGE_GAIN * edges_by_scale / (mean_edges + EDGE_OFFSET)
        yield _MapGroup(normalized_edges.flatten(1, 2))

        fine_second_order = _compute_modulus(_apply_wavelets(downsampled_edges, self.fine))
        coarse_second_order = _compute_modulus(_apply_wavelets(_downsample_maps(first_order), self.fine))
        second_order = torch.cat([_downsample_maps(fine_second_order), coarse_second_order], dim=1)
        yield _MapGroup(second_order, use_fine_grid=False)

    def _compute_orientation_bins(self, padded_grey: Tensor) -> Tensor:
        """Return `(n, directions, height, width)` maps of how closely the gradient follows each direction."""
        horizontal_difference = padded_grey[..., 1:-1, 2:] - padded_grey[..., 1:-1, :-2]
        vertical_difference = padded_grey[..., 2:, 1:-1] - padded_grey[..., :-2, 1:-1]
        gradient = torch.cat([horizontal_difference, vertical_difference], dim=1) / 2
        magnitude = _compute_modulus(gradient)
        projections = _project_vectors(self.directions, gradient)
        bins = projections.sub_(MIN_ORIENTATION_COSINE * magnitude).relu_()
        return bins.div_(magnitude + GRADIENT_OFFSET)

    def _compute_intensity_bins(self, grey: Tensor) -> Tensor:
        """Return `grey`, followed by one map per element of `GREY_LEVELS`."""
        levels, widths = self.greys
        bins = (1 - (grey - levels).abs() / widths).relu_()
        return torch.cat([grey, bins], dim=1)

    def _generate_colour_groups(self, images: Tensor) -> Iterator[_MapGroup]:
        """Yield the hues and the colour edges of `(n, 3, height, width)` images."""
        red, green, blue = _downsample_maps(images).unbind(dim=1)
        opponent_colours = torch.stack([red - green, (red + green) / 2 - blue], dim=1)
        hue_bins = _project_vectors(self.hues, opponent_colours).relu_()
        yield _MapGroup(HUE_GAIN * hue_bins)
        colour_edges = _compute_modulus(_apply_wavelets(opponent_colours, self.broad))
        yield _MapGroup(colour_edges, use_fine_grid=False)


def _pool_log_ratios(maps: Tensor, use_fine_grid: bool) -> Tensor:
    """Average `(n, maps, height, width)` over each pooling window.

    Returns:
        Tensor of shape `(n, maps + 1, windows)`: the logarithm of each map's ratio to the mean of the maps,
        followed by the logarithm of that mean.
    """
    height, width = maps.shape[2:]
    windows = _create_pooling_windows(height, width, use_fine_grid).to(maps, non_blocking=True)
    pooled = maps.flatten(2) @ windows  # (n, maps, windows)
    log_mean = pooled.mean(dim=1, keepdim=True).add_(LOG_EPSILON).log_()
    log_ratios = pooled.add_(LOG_EPSILON).log_().sub_(log_mean)
    return torch.cat([log_ratios, log_mean], dim=1)


def _create_morlet_wavelets(
    radius: int, sigma: float, frequency: float, slant: float, angle_count: int = 4
) -> Tensor:
    """Create zero-mean Morlet wavelets.

    Args:
        radius: Half the side of the kernel in pixels, so that `side = 2 * radius + 1`.
        sigma: Standard deviation of the Gaussian envelope along the wave, in pixels.
        frequency: Frequency of the wave, in radians per pixel.
        slant: Ratio of `sigma` to the standard deviation across the wave.
        angle_count: Number of orientations in [0, π).

    Returns:
        Kernels of shape `(2 * angle_count, 1, side, side)`: the real parts, then the imaginary parts.
    """
    coordinates = torch.arange(-radius, radius + 1.0)
    y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
    directions = _create_unit_vectors(2 * angle_count)[:angle_count]
    cos, sin = directions.T[..., None, None]  # each (angles, 1, 1)
    parallel = x * cos + y * sin
    perpendicular = y * cos - x * sin
    log_envelope = -(parallel**2 + (slant * perpendicular) ** 2) / (2 * sigma**2)
    envelope = log_envelope.flatten(1).softmax(1).view_as(parallel)  # (angles, side, side), each sums to 1
    phase = frequency * parallel
    cosine = phase.cos()
    cosine_mean = (envelope * cosine).sum(dim=(1, 2), keepdim=True)
    real_parts = envelope * (cosine - cosine_mean)
    imaginary_parts = envelope * phase.sin()
    return torch.cat([real_parts, imaginary_parts]).unsqueeze(1)


def _create_unit_vectors(angle_count: int) -> Tensor:
    """Return evenly spaced points on the unit circle, of shape `(angle_count, 2)`."""
    angles = torch.arange(angle_count) * 2 * math.pi / angle_count
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _project_vectors(unit_vectors: Tensor, vectors: Tensor) -> Tensor:
    """Project `(n, 2, height, width)` vectors on `(k, 2)` unit vectors, giving `(n, k, height, width)`."""
    projections = unit_vectors @ vectors.flatten(2)
    return projections.unflatten(2, vectors.shape[2:])


def _apply_wavelets(maps: Tensor, wavelets: Tensor) -> Tensor:
    """Convolve each of the `(n, maps, height, width)` maps with every wavelet.

    Returns:
        Tensor of shape `(n, 2 * maps * angles, height, width)`, with all real parts before the imaginary.
    """
    batch_size, map_count, height, width = maps.shape
    radius = wavelets.shape[-1] // 2
    single_maps = maps.flatten(0, 1).unsqueeze(1)  # (n * maps, 1, height, width)
    padded = F.pad(single_maps, (radius,) * 4, mode="replicate")
    responses = F.conv2d(padded, wavelets).view(batch_size, map_count, 2, -1, height, width)
    responses_by_part = responses.transpose(1, 2)  # (n, 2, maps, angles, height, width)
    return responses_by_part.flatten(1, 3)


def _compute_modulus(responses: Tensor) -> Tensor:
    """Return the modulus of complex maps whose real parts are the first half of the channels."""
    real, imaginary = responses.chunk(2, dim=1)
    return real.square().addcmul_(imaginary, imaginary).sqrt_()


def _downsample_maps(maps: Tensor) -> Tensor:
    """Average 2×2 blocks. An odd side is first padded by replication."""
    height, width = maps.shape[2:]
    if height % 2 or width % 2:
        maps = F.pad(maps, (0, width % 2, 0, height % 2), mode="replicate")
    row_sums = maps[:, :, ::2] + maps[:, :, 1::2]
    block_sums = row_sums[..., ::2] + row_sums[..., 1::2]
    return block_sums.mul_(0.25)


def _compute_texture_maps(grey: Tensor, padded_grey: Tensor) -> Tensor:
    """Return `(n, 6, height, width)` maps of smoothness, local contrast, non-black pixels and highlights."""
    patches = padded_grey.unfold(2, 3, 1).unfold(3, 3, 1)  # (n, 1, height, width, 3, 3)
    neighbours = patches.permute(4, 5, 0, 1, 2, 3).flatten(0, 1)  # (9, n, 1, height, width)
    local_min = neighbours.amin(dim=0)
    local_max = neighbours.amax(dim=0)
    local_contrast = (local_max - local_min) / (local_max + CONTRAST_OFFSET)

    non_dark_mask = _compute_intensity_mask(local_max, DARK_LEVEL)
    smoothness = [(-rate * local_contrast).exp() * non_dark_mask for rate in SMOOTHNESS_DECAY_RATES]
    interior_contrast = local_contrast * _compute_intensity_mask(local_min, BLACK_LEVEL)
    non_black_mask = _compute_intensity_mask(grey, BLACK_LEVEL)
    max_grey = grey.amax(dim=(2, 3), keepdim=True)
    highlights = (grey / (max_grey + HIGHLIGHT_OFFSET)) ** 3
    return torch.cat([*smoothness, interior_contrast, non_black_mask, highlights], dim=1)


def _compute_intensity_mask(grey: Tensor, saturation_level: float) -> Tensor:
    """Return a soft mask that rises linearly from 0 at black to 1 at `saturation_level`."""
    return (grey / saturation_level).clamp_(0, 1)


def _create_pooling_windows(height: int, width: int, use_fine_grid: bool) -> Tensor:
    """Return `(height · width, windows)` weights for a global window and the coarse grid.

    `use_fine_grid` adds the fine grid, whose horizontally mirrored windows are averaged.
    """
    grids = []
    for grid_size in (1, COARSE_GRID_SIZE):
        rows = _create_gaussian_windows(height, grid_size)
        columns = _create_gaussian_windows(width, grid_size)
        grids.append(torch.kron(rows, columns))
    if use_fine_grid:
        rows = _create_gaussian_windows(height, FINE_GRID_SIZE)
        columns = _create_gaussian_windows(width, FINE_GRID_SIZE)
        symmetric_columns = (columns + columns.flip(0)) / 2
        distinct_count = math.ceil(FINE_GRID_SIZE / 2)
        grids.append(torch.kron(rows, symmetric_columns[:distinct_count]))
    return torch.cat(grids).T


def _create_gaussian_windows(length: int, window_count: int) -> Tensor:
    """Return evenly spaced one-dimensional windows that each sum to 1, of shape `(window_count, length)`."""
    positions = (torch.arange(length) + 0.5) / length
    centres = (torch.arange(window_count) + 0.5) / window_count
    std = min(MAX_WINDOW_STD, WINDOW_STD / window_count)
    z_scores = (positions - centres[:, None]) / std
    return (-(z_scores**2) / 2).softmax(dim=1)

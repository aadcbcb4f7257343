"""Plots of coefficient spectra and of a network's outputs along paths."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from nflkit.functional.polynomial_fit import PolynomialFit, compute_spectrum_degree
from nflkit.utils.plotting import add_legend, create_panels

MAX_PLOTTED_OUTPUTS = 3


def plot_spectrum(spectra: Mapping[str, Tensor]) -> Figure:
    """Plot the mean coefficient magnitude by degree for each named `(paths, degrees)` spectrum."""
    figure, [axes] = create_panels()
    for name, spectrum in spectra.items():
        axes.semilogy(spectrum.mean(0).cpu().clamp(min=1e-8), marker=".", label=name)
    axes.set(xlabel="degree k", ylabel="mean |cₖ|, summed over outputs")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(axes)
    return figure


def plot_slices(values: Tensor, nodes: Tensor, fit: PolynomialFit) -> Figure:
    """Plot the highest-variance outputs of `(paths, nodes, outputs)` values with their polynomial fits."""
    values = values.cpu()
    coefficients = fit.fit_coefficients(values, nodes)
    grid = torch.linspace(0, 1, 200, dtype=torch.float64)
    curves = fit.compute_design_matrix(grid) @ coefficients.double()
    figure, panels = create_panels(len(values), columns=2, size=(2.9, 2.3))
    figure.supxlabel("position on the path")
    for path_index, axes in enumerate(panels):
        for output_index in values[path_index].std(0).argsort(descending=True)[:MAX_PLOTTED_OUTPUTS].tolist():
            [line] = axes.plot(
                grid, curves[path_index, :, output_index], linewidth=1, label=f"output {output_index}"
            )
            axes.plot(
                nodes[0], values[path_index, :, output_index], ".", color=line.get_color(), markersize=4
            )
        degree = compute_spectrum_degree(coefficients[path_index].abs().sum(-1), normalized=True)
        axes.set_title(f"normalized ED {degree:.2f}", fontsize="medium")
        add_legend(axes)
    return figure

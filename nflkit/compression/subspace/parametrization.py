"""Parametrization of a network's weights by low-dimensional coordinates: `θ = θ0 + P w`.

`θ` is the concatenation of the trained parameters, `θ0` its initial value and `P` a fixed random matrix. By
the chain rule, the gradient of `w` is `Pᵀ g`, where `g` is that of `θ`. Autograd therefore sees only the
ordinary parameters: `write_weights` runs before the forward pass, and `take_gradient` after the backward
pass.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from nflkit import _compat
from nflkit.compression.subspace.projectors import Projector


class Subspace:
    """Writes `θ0 + P w` into the parameters, which stay leaf tensors with their names, layout and tying.

    Args:
        parameters: The trained parameters, keyed by name, with `size` elements in total.
        prior: Their initial values `θ0`, under the same keys.
        projector: The map `P`, of shape `(size, dim)`.

    Attributes:
        projected_gradient: `Pᵀ g`, if a training step has already computed it within its CUDA graph. That
            step sets it, and `take_gradient` clears it.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], prior: Mapping[str, Tensor], projector: Projector
    ) -> None:
        self.parameters = list(parameters.values())
        self.device = self.parameters[0].device
        self.dtype = torch.promote_types(self.parameters[0].dtype, torch.float32)
        self.projector = projector.to(self.device, self.dtype)
        initial_weights = torch.cat([prior[name].flatten() for name in parameters])
        self._initial_weights = initial_weights.to(self.device, self.dtype)
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._scratch = torch.empty_like(self._initial_weights)
        self._scratch_parts = self._split_by_parameter(self._scratch)
        self.projected_gradient: Tensor | None = None

    def _split_by_parameter(self, flat: Tensor) -> list[Tensor]:
        """Return views of the `(size,)` tensor `flat` with the shapes of the parameters."""
        parts = flat.split(self._sizes)
        return [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]

    @torch.no_grad()
    def write_weights(self, coordinates: Tensor) -> None:
        """Set the parameters to `θ0 + P w`, for `coordinates` of shape `(dim,)`."""
        with torch.autocast(self.device.type, enabled=False):
            weights = self.projector.expand(coordinates, self._scratch).add_(self._initial_weights)
        parts = self._scratch_parts if weights is self._scratch else self._split_by_parameter(weights)
        _copy_tensors([parameter.data for parameter in self.parameters], parts)

    @torch.no_grad()
    def project_gradients(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return `Pᵀ g` for one dense gradient per parameter."""
        _copy_tensors(self._scratch_parts, gradients)
        with torch.autocast(self.device.type, enabled=False):
            return self.projector.reduce(self._scratch)

    def take_gradient(self) -> Tensor:
        """Return and clear `projected_gradient` if it is set, or else `Pᵀ g` of the weights' gradients."""
        projected = self.projected_gradient
        if projected is not None:
            self.projected_gradient = None
            return projected
        gradients = []
        for parameter in self.parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(gradient)
            parameter.grad = None
        return self.project_gradients(gradients)


def _copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy the contiguous pairs in one kernel. A strided pair among them would force one kernel per pair."""
    batched_destinations = []
    batched_sources = []
    for destination, source in zip(destinations, sources, strict=True):
        if destination.is_contiguous() and source.is_contiguous():
            batched_destinations.append(destination.view(-1))
            batched_sources.append(source.view(-1))
        else:
            destination.copy_(source)
    if batched_sources:
        _compat.copy_tensors(batched_destinations, batched_sources)

"""Inputs of a classifier's last layer, which can be cached while only that layer changes."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from nflkit import _compat
from nflkit.certification.evaluation import Predict, compute_output
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.exceptions import UnsupportedModelError


class LayerCall(NamedTuple):
    features: Tensor
    output: Tensor


class HeadFeatures:
    """Computes the inputs of `layer`, and caches them on their device for the batches of `cached_data`.

    The cache key is the batch index, because hashing the content would synchronize with the device.
    `Certifier` checks that the data and its transfer hooks give the same batches in each pass.

    Args:
        predict: Function that maps the module and a batch's inputs to logits.
        layer: Name of the linear layer, whose input must have shape `(examples, features)`.
        cached_data: The examples whose features are cached, or None to disable the cache.
    """

    def __init__(self, predict: Predict, layer: str, cached_data: EvaluationSet | None) -> None:
        self.predict = predict
        self.layer = layer
        self.cached_data = cached_data
        self._cache: dict[int, Tensor] = {}

    def compute_features(self, module: nn.Module, inputs: Any) -> Tensor:
        index = None if self.cached_data is None else self.cached_data.get_batch_index(inputs)
        if index in self._cache:
            return self._cache[index]
        calls: list[LayerCall] = []

        def record_call(_: nn.Module, args: tuple, layer_output: Tensor) -> None:
            calls.append(LayerCall(features=args[0], output=layer_output))

        with module.get_submodule(self.layer).register_forward_hook(record_call):
            output = compute_output(module, self.predict, inputs)
        call = calls[0] if len(calls) == 1 else None
        if call is None or call.features.ndim != 2 or not _is_unmodified_view(call.output, output):
            raise UnsupportedModelError(
                f"The logits must be what {self.layer} returns, unchanged and from one call. Name the right "
                "layer with layer=, or pass a predict= that stops there."
            )
        if index is not None:
            self._cache[index] = call.features.clone()
        return call.features

    def compute_logits(self, module: nn.Module, inputs: Any) -> Tensor:
        head: Any = module.get_submodule(self.layer)
        return head(self.compute_features(module, inputs).to(head.weight.device))


def _is_unmodified_view(layer_output: Tensor, output: Any) -> bool:
    """Return whether `output` is `layer_output` or a reshaped view of it, with no in-place modification."""
    if not isinstance(output, Tensor):
        return False
    shares_memory = output.data_ptr() == layer_output.data_ptr() and output.numel() == layer_output.numel()
    return shares_memory and not _compat.get_tensor_version(layer_output)

"""The prior: all state of the certified classifier that is not in the message.

The message is the bit string that encodes the trained weights, and the bound grows with its length.
Everything else must be independent of the counted examples, on which the errors are evaluated. BatchNorm
statistics are too long to encode, so they are recomputed on a calibration set that is not counted.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from safetensors.torch import save as serialize
from torch import Tensor, nn

from nflkit import _compat
from nflkit.certification.evaluation import Predict, compute_logits, get_device, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.compression.codec import Message
from nflkit.exceptions import CertificationError, DataError, UnsupportedModelError
from nflkit.utils import portable_rng
from nflkit.utils.io import Key

VERSION = 1
MIN_CALIBRATION_SIZE = 2  # a variance needs two examples
MAX_CALIBRATION_SIZE = 512
CALIBRATION_DIVISOR = 10  # within those limits, one example in this many calibrates BatchNorm
CALIBRATION_BATCH_SIZE = 128


def strip_compile_prefix(name: str) -> str:
    """Remove the `_orig_mod` components that `torch.compile` adds to a qualified name."""
    return f"{name}.".replace(f"{_compat.COMPILED_MODULE_NAME}.", "").rstrip(".")


def get_module_state(module: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers, including non-persistent buffers. Tied tensors appear once."""
    return {
        strip_compile_prefix(name): value
        for name, value in [*module.named_parameters(), *module.named_buffers()]
    }


@torch.no_grad()
def set_module_state(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    state = get_module_state(module)
    for name, value in values.items():
        state[name].copy_(value)


def check_no_sync_batch_norm(module: nn.Module) -> None:
    for name, submodule in module.named_modules():
        if isinstance(submodule, nn.SyncBatchNorm):
            raise CertificationError(
                f"BatchNorm statistics must come from one process, but {name} is a SyncBatchNorm. "
                "Set sync_batchnorm=False."
            )


@dataclass(frozen=True)
class PriorState:
    """State of the module before training.

    Attributes:
        tensors: All parameters and buffers, keyed by name.
        encoded_names: Names of the tensors that the message encodes, in the message's order.
        calibrated_layers: Names of the BatchNorm layers whose statistics come from the calibration set.
        card: Description from which nflkit can build the module, or None.
    """

    tensors: Annotated[dict[str, Tensor], Key("tensors")]
    encoded_names: Annotated[list[str], Key("trained")]
    calibrated_layers: Annotated[list[str], Key("calibrated")]
    card: Annotated[dict[str, Any] | None, Key("card")] = None

    @classmethod
    def from_module(cls, module: nn.Module, encoded_names: list[str]) -> "PriorState":
        """Copy the state of `module` to the CPU. BatchNorm layers in train mode will be calibrated."""
        calibrated_layers = [
            strip_compile_prefix(name)
            for name, submodule in module.named_modules()
            if isinstance(submodule, _compat.BatchNormBase)
            and submodule.training
            and submodule.track_running_stats
        ]
        tensors = {
            name: value.detach().cpu().contiguous().clone()
            for name, value in get_module_state(module).items()
        }
        return cls(tensors, list(map(strip_compile_prefix, encoded_names)), calibrated_layers)

    @property
    def encoded_tensors(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.encoded_names}

    def check_initial_values(self, initial_values: Mapping[str, Tensor]) -> None:
        """Raise if training has begun, since the prior would then depend on the counted examples."""
        for name, initial_value in zip(self.encoded_names, initial_values.values(), strict=True):
            current_value = self.tensors[name]
            if not torch.equal(current_value, initial_value.to(current_value)):
                raise CertificationError(
                    f"{name} no longer has its initial value, so the module's state is not a valid prior. "
                    "Create the Certifier before training."
                )

    def to_bytes(self) -> bytes:
        """Serialize as safetensors, with the other fields as JSON metadata."""
        metadata = {
            "version": VERSION,
            "trained": self.encoded_names,
            "calibrated": self.calibrated_layers,
            "card": self.card,
        }
        return serialize(self.tensors, {"nflkit": json.dumps(metadata)})

    def split_calibration_set(
        self, data: EvaluationSet, balanced: bool
    ) -> tuple[EvaluationSet, EvaluationSet]:
        """Return the BatchNorm calibration set and the counted set. The split ignores the inputs."""
        if not self.calibrated_layers:
            return data.select(torch.arange(0)), data
        calibration_size = max(MIN_CALIBRATION_SIZE, len(data) // CALIBRATION_DIVISOR)
        calibration_size = min(MAX_CALIBRATION_SIZE, calibration_size)
        order = portable_rng.draw_permutation("set-aside", len(data))
        calibration_indices = order[:calibration_size]
        if balanced:  # stratify, so that the remaining examples stay balanced
            calibration_indices = _select_stratified_indices(data, order, calibration_size)
        if len(data) <= len(calibration_indices):
            raise DataError(
                f"data must have more than the {len(calibration_indices)} examples that calibrate BatchNorm, "
                f"got {len(data)}."
            )
        is_counted = ~torch.isin(order, calibration_indices)
        counted_indices = order[is_counted].sort().values
        return data.select(calibration_indices), data.select(counted_indices)

    def restore_module(self, module: nn.Module) -> nn.Module:
        """Load the prior's tensors into `module`, and return it in eval mode."""
        actual = {name: tensor.shape for name, tensor in get_module_state(module).items()}
        expected = {name: tensor.shape for name, tensor in self.tensors.items()}
        mismatched = [name for name in actual | expected if actual.get(name) != expected.get(name)]
        if mismatched:
            name = mismatched[0]
            raise UnsupportedModelError(
                f"The module is not the prior's architecture: expected shape {expected.get(name)} for "
                f"{name}, got {actual.get(name)}."
            )
        set_module_state(module, self.tensors)
        return module.eval()

    def decode_into(
        self, module: nn.Module, message: Message, predict: Predict, calibration_set: EvaluationSet
    ) -> nn.Module:
        """Load the certified classifier into `module`, overwriting all of its parameters and buffers."""
        set_module_state(self.restore_module(module), message.decode_weights(self.encoded_tensors))
        submodules = {strip_compile_prefix(name): submodule for name, submodule in module.named_modules()}
        layers = [submodules[name] for name in self.calibrated_layers]
        if layers:
            _calibrate_batch_norm(module, layers, predict, calibration_set)
        return module


def _select_stratified_indices(data: EvaluationSet, order: Tensor, total_count: int) -> Tensor:
    """Return the first indices in `order` of each class, equally many of each, with classes interleaved."""
    label_batches = [labels for _, labels in data.iterate_batches(torch.device("cpu"))]
    ordered_labels = torch.cat(label_batches)[order]
    classes = ordered_labels.unique()
    count_per_class = max(1, total_count // len(classes))
    columns = []
    for label in classes:
        class_indices = order[ordered_labels == label]
        columns.append(class_indices[:count_per_class])
    return torch.stack(columns, dim=1).flatten()


def _calibrate_batch_norm(
    module: nn.Module, layers: list[Any], predict: Predict, calibration_set: EvaluationSet
) -> None:
    """Recompute the running statistics as cumulative averages over batches of near-equal size.

    The batch size does not depend on the user's loader.
    """
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
        layer.training = True
    batch_count = math.ceil(len(calibration_set) / CALIBRATION_BATCH_SIZE)
    with use_float32_inference(module):
        for indices in torch.arange(len(calibration_set)).tensor_split(batch_count):
            batch_set = replace(calibration_set.select(indices), batch_size=len(indices))
            for inputs, labels in batch_set.iterate_target_batches(get_device(module)):
                compute_logits(module, predict, inputs, len(labels))
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
        layer.training = False

"""CUDA graphs and `torch.compile` for the training step: the callback behind a recipe's `compile` key.

To *capture* a step is to record its kernels as a CUDA graph, which is then *replayed* without running Python.
The callback decides once per fit:

1. `on_train_start` marks the decision as pending.
2. `wrap_step` observes the eager steps, to see whether the loss depends on every trainable parameter.
3. `on_train_batch_end`, after the first optimizer step, installs a `CapturedStep`. If that would change the
   result, it only applies `torch.compile`.
4. `teardown` undoes either.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nflkit import _compat
from nflkit.callbacks.base import find_callback, get_callback_classes, is_sharded
from nflkit.callbacks.steps.captured import CapturedStep
from nflkit.callbacks.steps.step_callback import StepCallback
from nflkit.callbacks.steps.wrapper import get_wrapped_step
from nflkit.callbacks.subspace_compression import SubspaceCompression
from nflkit.capture.regions import CompiledRegions, find_outermost_networks, find_repeated_blocks
from nflkit.compression.subspace.coordinates import Coordinates
from nflkit.utils.module_state import list_submodules
from nflkit.utils.precision import get_gradient_scaler
from nflkit.utils.pytree import collect_leaf_tensors
from nflkit.utils.validation import require

log = logging.getLogger("lightning.pytorch.nflkit")

CompileMode = Literal["auto"] | bool


class StepCompiler(StepCallback):
    """Replays the training step of `Classifier` and `PPO` as CUDA graphs, and compiles their networks.

    The graphs contain the forward and backward passes, `EDRegularizer`'s penalty, `SubspaceCompression`'s
    projection and the optimizer's update. The first optimizer step always runs eagerly.

    Args:
        mode: True applies `torch.compile` to any model on any device, and on CUDA captures the step where it
            can. The network's passes must then depend only on tensors, and no callback may change the network
            during the fit. "auto" and False leave the step eager.

    Attributes:
        captured_step: The captured step of the latest fit, or None if it has none. It is set after the first
            optimizer step.

    Raises:
        SettingError: If `mode` is not "auto", True or False.
        UnsupportedModelError: During `fit` with `mode=True`, beside a pruning or finetuning callback.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import EDRegularizer, StepCompiler
        >>> trainer = Trainer(callbacks=[EDRegularizer(), StepCompiler(True)], logger=False)
    """

    has_functional_form = True
    incompatible_callbacks = get_callback_classes("BaseFinetuning", "ModelPruning")
    incompatibility_reason = "a compiled step does not follow later changes to the network"

    def __init__(self, mode: CompileMode = "auto") -> None:
        require(
            mode == "auto" or isinstance(mode, bool), "compile", f"must be auto, true or false, got {mode!r}."
        )
        self.active = mode is True  # "auto" excludes this path until it has been validated on a GPU
        self.captured_step: CapturedStep | None = None
        self._cleanup = ExitStack()
        self._is_capture_pending = False  # Lightning's finders run steps without calling `on_train_start`

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.captured_step = None
        super().setup(trainer, pl_module, stage)
        self.has_modified_step = True  # a step that cannot be captured stays eager, which is no error

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._first_global_step = trainer.global_step
        self._is_capture_pending = self.active
        self._reaches_all_parameters = False
        if self.active:
            get_wrapped_step(pl_module).accepts_custom_code = True

    def wrap_step(self, module: Any, run: Callable[[Any], Any], batch: Any) -> Any:
        output = run(batch)
        if self._is_capture_pending and isinstance(output, Tensor):
            trainable_parameters = {parameter for parameter in module.parameters() if parameter.requires_grad}
            self._reaches_all_parameters = collect_leaf_tensors(output) == trainable_parameters
        return output

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._is_capture_pending and trainer.global_step > self._first_global_step:
            self._is_capture_pending = False
            self._capture_or_compile(trainer, pl_module, batch)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._cleanup.close()
        super().teardown(trainer, pl_module, stage)

    def _capture_or_compile(self, trainer: Any, module: Any, batch: Any) -> None:
        """Capture the step if every process can, and otherwise compile the networks."""
        compression = find_callback(trainer, SubspaceCompression)
        coordinates = None if compression is None else compression.coordinates
        local_reason = self._get_no_capture_reason(trainer, module, has_subspace=coordinates is not None)
        if trainer.strategy.reduce_boolean_decision(local_reason is None):
            self._capture_step(module, coordinates, batch_size=len(batch[0]))
        else:
            reason = local_reason or "another process cannot"
            _log_on_rank_zero(trainer, f"The training step is not captured: {reason}.")
            self._compile_in_place(module)

    def _capture_step(self, module: Any, coordinates: Coordinates | None, batch_size: int) -> None:
        """Route later steps through a `CapturedStep`, compiled for batches of `batch_size`."""
        self.captured_step = CapturedStep(module, coordinates)
        self._cleanup.callback(self.captured_step.close)
        get_wrapped_step(module).captured_loss_function = self.captured_step.compute_loss
        regions = find_repeated_blocks(module) or find_outermost_networks(module)
        self.captured_step.gradient_function.compile_regions(CompiledRegions(regions), batch_size)
        if self.captured_step.gradient_function.graphed.enabled:
            _log_on_rank_zero(module.trainer, "The training step is replayed as CUDA graphs.")

    def _get_no_capture_reason(self, trainer: Any, module: Any, has_subspace: bool) -> str | None:
        """Return the reason why a captured step would differ from the eager one, or None."""
        tracing_reason = get_wrapped_step(module).get_tracing_reason()
        if tracing_reason is not None:
            return tracing_reason
        if get_gradient_scaler(trainer) is not None:
            return f"precision={trainer.precision!r} scales the loss"
        if not self._reaches_all_parameters:
            return "the loss does not depend on every trainable parameter"
        if len({parameter.dtype for parameter in module.parameters()}) > 1:
            return "the parameters have several dtypes"
        if is_sharded(trainer) or list_submodules(module, nn.SyncBatchNorm):
            return "the passes communicate between processes"
        model = trainer.strategy.model
        has_hook = isinstance(model, DistributedDataParallel) and _compat.has_communication_hook(model)
        if has_hook and not has_subspace:  # SubspaceCompression registers a hook of its own
            return "DDP has a communication hook"
        return None

    def _compile_in_place(self, module: Any) -> None:
        """Compile each network that is neither compiled nor wrapped already, until `teardown`."""
        for network in find_outermost_networks(module):
            if not _compat.is_compiled_in_place(network) and "forward" not in vars(network):
                network.compile()
                self._cleanup.callback(vars(network).pop, _compat.COMPILED_CALL_ATTRIBUTE)


def _log_on_rank_zero(trainer: Any, message: str) -> None:
    if trainer.is_global_zero:
        log.info(message)

"""Training of any LightningModule in a random subspace, and encoding of its weights as a short message.

`P` is a fixed random matrix, so only the few *coordinates* `w` of `θ = θ0 + P w` have to be encoded (Lotfi et
al. 2022). The *prior* `θ0` is the module's weights before training, and the *message* is the byte string that
encodes the quantized `w`. A shorter message gives a tighter generalization bound. The hooks run in this
order:

1. `on_fit_start` replaces the optimizer's parameters by the coordinates.
2. `on_train_batch_start` advances the quantization schedule.
3. `on_after_backward` projects the weights' gradient `g` to `Pᵀg`. After the optimizer's step, a hook of the
   compressor writes the new weights.
4. `on_fit_end` serializes the message, loads its decoded weights and restores the optimizer.
"""

import math
from functools import partial
from typing import Any, Literal

from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from nflkit import _compat
from nflkit.callbacks.base import find_callback, get_callback_classes
from nflkit.callbacks.compression import CompressionCallback
from nflkit.compression.codec import SubspaceMessage
from nflkit.compression.subspace.compressor import Grid, SubspaceCompressor, SubspaceConfig
from nflkit.compression.subspace.coordinates import Coordinates
from nflkit.compression.subspace.projectors import ProjectorName
from nflkit.exceptions import DataError, StorageError, UnsupportedModelError
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.precision import get_gradient_scaler
from nflkit.utils.validation import format_list


class SubspaceCompression(CompressionCallback):
    """Optimizes `dim` coordinates `w` instead of the module's weights `θ = θ0 + P w`.

    The last part of training uses quantized coordinates with a straight-through gradient. After `fit`, the
    module holds the weights decoded from `message`.

    Args:
        dim: Number of coordinates, from 1 to 2²⁴. It may be None only for the "identity" projector, which has
            one coordinate per weight.
        projector: Structure of `P`: "kronecker", "kronecker_film", "dense", "sparse" or "identity".
        levels: Number of quantization levels, from 2 to 256.
        grid: Whether the levels are "learned" or "uniform", that is, evenly spaced around zero.
        step: Spacing of a uniform grid, greater than 0. It requires `grid="uniform"`. By default, it is
            estimated from the scale of the coordinates.
        rate: Coefficient of the rate penalty in the loss, at least 0. The penalty is the estimated message
            length in nats per training example.
        quantized_share: Fraction of training that uses quantized coordinates, in [0, 1].
        gain: Factor on the coordinates, greater than 0, which acts as a learning rate multiplier.
            "unit-columns" scales `P` as Lotfi et al. do, so that their learning rates apply.
        seed: Random seed of `P`, from 0 to 2³² − 1.

    Attributes:
        config: The validated arguments.
        prior: The weights `θ0` by name, set at the start of `fit`.
        message: The encoded coordinates, set at the end of `fit`. It is None until then.

    Raises:
        InputError: If an argument is out of range or, during `fit`, if there is not exactly one optimizer, it
            is LBFGS, the length of training is unknown, the weights are sharded, the resumed state has
            different settings, a callback prunes or averages the weights, or `requires_grad` changes.

    Examples:
        >>> import nflkit
        >>> from lightning import Trainer
        >>> data = nflkit.TableData("sample")
        >>> model = nflkit.Classifier("mlp", data.num_classes, data.input_shape)
        >>> compression = nflkit.SubspaceCompression(dim=50)
        >>> bound = nflkit.PACBayesBound(prior="untrained")
        >>> Trainer(
        ...     max_epochs=1, callbacks=[compression, bound], accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... ).fit(model, data)
        >>> len(compression.message) < 50
        True
    """

    stored_name = "SubspaceCompression"

    def __init__(
        self,
        dim: int | None = None,
        projector: ProjectorName = "kronecker",
        levels: int = 7,
        grid: Grid = "learned",
        step: float | None = None,
        rate: float = 0.0,
        quantized_share: float = 0.3,
        gain: float | Literal["unit-columns"] = 1.0,
        seed: int = 0,
    ) -> None:
        self.config = SubspaceConfig(
            dim=dim,
            projector=projector,
            levels=levels,
            grid=grid,
            step=step,
            rate=rate,
            quantized_share=quantized_share,
            gain=gain,
            seed=seed,
        )
        self.prior = {}
        self._stored_state: dict[str, Any] = {}  # from a checkpoint or an earlier fit
        self._module: Any = None
        self._compressor: SubspaceCompressor | None = None
        self._example_count: int | None = None
        self._replaced_groups: list[dict[str, Any]] = []  # the optimizer's parameters before the fit
        self._requires_grad_flags: dict[str, bool] = {}
        self._final_optimizer_state: dict[str, Any] | None = None  # that of the coordinates, after the fit

    @property
    def coordinates(self) -> Coordinates | None:
        """The coordinates that the optimizer trains, or None outside `fit`."""
        return None if self._compressor is None else self._compressor.coordinates

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self.reject_callbacks(
                trainer, get_callback_classes("BaseFinetuning"), "the subspace is fixed when training starts"
            )
            self.reject_callbacks(
                trainer,
                get_callback_classes("LearningRateFinder"),
                "it would tune the learning rate for the weights instead of the coordinates",
            )

    def attach_to_module(self, trainer: Any, module: Any) -> None:
        """Replace the optimizer's parameters by the coordinates. Only the first call per fit does so."""
        if self._compressor is not None:
            return
        self.reject_finders(trainer)
        if len(trainer.optimizers) != 1:
            raise UnsupportedModelError(
                f"SubspaceCompression needs exactly one optimizer, got {len(trainer.optimizers)}."
            )
        self.is_resuming = trainer.ckpt_path is not None or module is self._module
        if not self.is_resuming:
            self._stored_state = {}
        elif not self._stored_state:
            raise StorageError(
                "ckpt_path must be a checkpoint written with SubspaceCompression, "
                f"but {trainer.ckpt_path} has no state for it."
            )
        module.zero_grad()  # the optimizer no longer clears what an earlier fit or a finder has left
        self._optimizer = trainer.optimizers[0]
        self._replaced_groups = [_get_parameter_entries(group) for group in self._optimizer.param_groups]
        self._compressor = SubspaceCompressor(module, self._optimizer, self.config, self._stored_state)
        self.prior = self._compressor.prior
        self._module = module
        self._requires_grad_flags = _get_requires_grad_flags(module)
        self._final_optimizer_state = None
        self.message = None
        _disable_gradient_reduction(trainer.strategy.model)

    def create_message(self) -> SubspaceMessage:
        assert self._compressor is not None
        return self._compressor.create_message()

    def finish_compression(self, trainer: Any, module: Any) -> bytes:
        message = super().finish_compression(trainer, module)
        self._detach_from_module()
        return message

    def _detach_from_module(self) -> None:
        """Keep the state that a later fit resumes from, and return the optimizer to the module's weights."""
        if self.coordinates is not None:
            self._stored_state = self.state_dict()
            self.coordinates.remove_hook()
            self._compressor = None
            self._final_optimizer_state = self._optimizer.state_dict()
            self._restore_optimizer()

    def _restore_optimizer(self) -> None:
        self._optimizer.state.clear()
        # The user's code may have appended groups.
        for group, entries in zip(self._optimizer.param_groups, self._replaced_groups, strict=False):
            group.update(entries)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep a checkpoint that is saved after `fit` resumable, although the optimizer has been restored."""
        if self._final_optimizer_state is not None and "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = [self._final_optimizer_state]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.attach_to_module(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step_count = _count_optimizer_steps(trainer)
        if not 0 < self._step_count < math.inf:
            raise UnsupportedModelError(
                f"SubspaceCompression needs to know when training ends, got {self._step_count} estimated "
                "steps. Set max_epochs or max_steps."
            )
        if self.config.rate:
            try:
                self._example_count = len(trainer.train_dataloader.dataset)
            except (AttributeError, TypeError) as error:
                raise DataError(
                    f"rate={self.config.rate} needs one training DataLoader whose dataset has a length "
                    f"({error})."
                ) from error

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._compressor is not None
        self._check_requires_grad(pl_module)
        self._compressor.start_step(trainer.global_step, self._step_count)

    def _check_requires_grad(self, module: Any) -> None:
        """Raise if the set of trainable parameters differs from the one that `P` was created for."""
        flags = _get_requires_grad_flags(module)
        if flags == self._requires_grad_flags:
            return
        changed_names = [name for name, flag in flags.items() if flag != self._requires_grad_flags.get(name)]
        raise UnsupportedModelError(
            "SubspaceCompression cannot follow parameters that are frozen or unfrozen during training, but "
            f"requires_grad changed for {format_list(changed_names, 5)}. Set it only before fit."
        )

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        assert self._compressor is not None
        if pl_module.automatic_optimization and _compat.is_accumulating(trainer):
            return
        self._compressor.project_gradient(
            self._example_count,
            scaler=get_gradient_scaler(trainer),
            all_reduce=partial(trainer.strategy.reduce, reduce_op="mean"),
        )

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        message_bits = 8 * len(self.create_message().to_bytes())
        pl_module.log("compression/message_bits", float(message_bits), **UNSYNCED_LOG_OPTIONS)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.finish_compression(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach_from_module()

    def state_dict(self) -> dict[str, Any]:
        return self._stored_state if self._compressor is None else self._compressor.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored_state = state_dict


def _disable_gradient_reduction(model: Any) -> None:
    """`Pᵀg` is linear in `g`, so only `Pᵀg` needs an all-reduce. Keep a user's communication hook."""
    if isinstance(model, DistributedDataParallel) and not _compat.has_communication_hook(model):
        model.register_comm_hook(None, noop_hook)


def _get_parameter_entries(group: dict[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in ("params", "param_names") if key in group}


def _get_requires_grad_flags(module: Any) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in module.named_parameters()}


def _count_optimizer_steps(trainer: Any) -> Any:
    """Return the length of training. Lightning's estimate ignores a `GradientAccumulationScheduler`."""
    scheduler = find_callback(trainer, get_callback_classes("GradientAccumulationScheduler"))
    batch_count = trainer.num_training_batches
    if scheduler is None or trainer.max_epochs in (None, -1) or batch_count == math.inf:
        return trainer.estimated_stepping_batches
    factors = map(scheduler.get_accumulate_grad_batches, range(trainer.max_epochs))
    step_count = sum(math.ceil(batch_count / factor) for factor in factors)
    return step_count if trainer.max_steps == -1 else min(step_count, trainer.max_steps)

"""The Jacobian penalty of Hoffman et al. (2019), a baseline for Effective Degree."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nflkit.callbacks.regularizer import Regularizer
from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.readout import Outputs
from nflkit.tracing.recomputation import may_recompute
from nflkit.tracing.step import NetworkArgument, Step
from nflkit.utils.module_state import disable_cudnn_for_rnns
from nflkit.utils.pytree import collect_autograd_nodes


class JacobianRegularizer(Regularizer):
    """Penalizes half the squared Frobenius norm of the prediction's Jacobian with respect to the input.

    For a random sign vector `v`, `‖vᵀJ‖²` is an unbiased estimate of `‖J‖²` that needs one backward pass. The
    network and its input are inferred from the *trace*, a record of the calls that `training_step` makes.

    Args:
        weight: Coefficient of the penalty in the loss, finite and at least 0.
        start: Fraction of training before the penalty begins, in [0, 1).
        ramp: Fraction of training over which the weight then rises from 0, in [0, 1].
        network: Name of a submodule, or a function of the module and the batch that returns the predictions.
            By default, the network is inferred from the trace.
        layer: Name of the submodule whose output is used instead of the input. By default, all embedding
            layers are used.
        outputs: Interpretation of the predictions: "softmax", "sigmoid", "probabilities" or "identity". By
            default, it is inferred from the step's loss.

    Raises:
        SettingError: If an argument is out of range.
        UnsupportedModelError: During `fit`, if the network uses activation checkpointing, no gradient reaches
            its input, or the weights are sharded.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, JacobianRegularizer
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[JacobianRegularizer()], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> bool(trainer.callback_metrics["penalty/jacobian"] > 0)
        True
    """

    stored_name = "JacobianRegularizer"
    requires_unsharded_weights = True

    def __init__(
        self,
        weight: float = 0.01,
        *,
        start: float = 0.0,
        ramp: float = 0.0,
        network: NetworkArgument = None,
        layer: str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        super().__init__(weight, start, ramp, network, layer, outputs)

    def penalty(self, step: Step) -> Tensor:
        inputs = step.inputs.detach()
        inputs = (inputs if inputs.is_floating_point() else inputs.float()).requires_grad_()
        # Fused attention and compiled code have no second derivative.
        with (
            sdpa_kernel(SDPBackend.MATH),
            disable_cudnn_for_rnns(step.module),
            torch.compiler.set_stance("force_eager"),
        ):
            outputs = step.network(inputs)
        if not self.has_modified_step and any(map(may_recompute, collect_autograd_nodes(outputs))):
            raise UnsupportedModelError(
                "JacobianRegularizer needs second derivatives, which it cannot compute through activation "
                "checkpointing. Disable activation checkpointing."
            )
        directions = torch.randn_like(outputs).sign()
        (gradient,) = torch.autograd.grad(outputs, inputs, directions, create_graph=True, allow_unused=True)
        if gradient is None:
            raise UnsupportedModelError(
                f"The prediction has no gradient with respect to the input of shape {tuple(inputs.shape)}. "
                "Pass network= with the name of the trained submodule."
            )
        return gradient.float().square().sum() / (2 * step.size)

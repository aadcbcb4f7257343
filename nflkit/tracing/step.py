"""The argument of `Regularizer.penalty`: one traced training step, with its network as a function.

A *traced step* is a training step whose module and function calls were recorded. A *replay* repeats the calls
that produced its prediction, on other inputs. A `Step` is created before the training step runs, and infers
the rest lazily afterwards:

1. `_detection` finds the prediction and the calls that produce it.
2. `replay` makes those calls a function of their inputs, for `network` and `along`.
3. `_supervision` finds the targets and the *readout*, which is the prediction's activation and class axis.

A *path* is a curve between two examples, and a *node* is a position in [0, 1] on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, get_args

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F

from nflkit.exceptions import SettingError, UnsupportedModelError
from nflkit.functional.paths import Paths
from nflkit.functional.readout import Outputs, Readout
from nflkit.tracing.advice import NETWORK_ARGUMENT_HINT
from nflkit.tracing.inner_loss import InnerLossCache
from nflkit.tracing.loss_detection import (
    DetectedPrediction,
    create_softmax_readout,
    detect_from_call,
    detect_prediction,
)
from nflkit.tracing.replay import Replay
from nflkit.tracing.supervision import MixedTargets, Supervision
from nflkit.tracing.tracer import TracedCall, Tracer
from nflkit.utils.module_state import list_submodules
from nflkit.utils.pytree import list_tensors
from nflkit.utils.validation import require_choice, suggest_choice

if TYPE_CHECKING:
    from nflkit.tracing.single_example import ExamplePairer

_MAX_LISTED_MODULES = 3
NetworkArgument = str | Callable[[Any, Any], Tensor] | None


@dataclass(frozen=True)
class TracingOverrides:
    """User settings that override what is inferred from the trace.

    Attributes:
        network: Name of a submodule, or a function of the module and the batch that returns the predictions.
        layer: Name of the submodule whose output is interpolated instead of the input or the embeddings.
        outputs: The activation with which the predictions are interpreted.
    """

    network: NetworkArgument = None
    layer: str | None = None
    outputs: Outputs | None = None

    def __post_init__(self) -> None:
        if self.outputs is not None:
            require_choice(self.outputs, get_args(Outputs), "outputs")

    def get_interpolated_layers(self, module: nn.Module) -> list[nn.Module]:
        """Return the submodule that `layer` names, or else all embedding layers of `module`."""
        if self.layer is not None:
            return [_get_submodule(module, self.layer, "layer")]
        return list_submodules(module, (nn.Embedding, nn.EmbeddingBag))


@dataclass
class StepHistory:
    """The state that the steps of one training run share.

    Attributes:
        inner_losses: The losses that modules compute in their own `forward`.
        example_pairer: The examples of earlier steps, for a batch size of one. See `pair_examples`.
    """

    inner_losses: InnerLossCache = field(default_factory=InnerLossCache)
    example_pairer: "ExamplePairer | None" = None


def _get_submodule(module: nn.Module, name: str, argument_name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        submodule_names = [submodule_name for submodule_name, _ in module.named_modules() if submodule_name]
        suggestion = suggest_choice(name, submodule_names)
        raise SettingError(
            argument_name, f"{type(module).__name__} has no submodule {name!r}.{suggestion}"
        ) from None


def _has_output(call: TracedCall, tensor: Tensor) -> bool:
    """Return whether `call` returned the object `tensor`. An equal tensor does not count."""
    return any(output is tensor for output in list_tensors(call.output))


class Step:
    """One traced training step, as passed to `Regularizer.penalty`.

    The regularizer constructs it. Its properties are computed on first access,
    and raise `UnsupportedModelError` if the network cannot be inferred from the trace.

    Args:
        tracer: Tracer that will record the step.
        overrides: User overrides for the network, the interpolated layer and the output activation.
        disable_noise: Whether replays must disable Gaussian noise and functional dropout.

    Attributes:
        module: The traced module, which under a Trainer is the LightningModule.
        batch: The batch as `training_step` received it.
        loss: The step's loss, or None until the step has returned it. The regularizer sets it, `seed` and
            `history` before it calls `penalty`.
        seed: The seed of the penalty's random numbers, which identifies the batch within the run.
        history: State that is shared with the other steps of the training run.

    Raises:
        SettingError: If `overrides.network` or `overrides.layer` names a submodule that does not exist.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, Regularizer
        >>> class Symmetry(Regularizer):
        ...     def penalty(self, step):
        ...         self.class_count = step.outputs.shape[1]
        ...         return (step.network(step.inputs.flip(-1)) - step.outputs).square().mean()
        >>> symmetry = Symmetry()
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[symmetry], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> symmetry.class_count
        10
    """

    def __init__(self, tracer: Tracer, overrides: TracingOverrides, disable_noise: bool = False) -> None:
        """Register the layers and submodules to record with the tracer, before the step runs."""
        self.module: Any = tracer.root
        self.batch = tracer.batch
        self.loss: Tensor | None = None
        self.seed: int | None = None
        self.history = StepHistory()
        self.recomputation_guard = tracer.recomputation_guard
        self._tracer = tracer
        self._overrides = overrides
        self._disable_noise = disable_noise
        self._layers = overrides.get_interpolated_layers(self.module)
        tracer.layers.update(self._layers)
        if isinstance(overrides.network, str):
            tracer.watched_calls.setdefault(_get_submodule(self.module, overrides.network, "network"), [])

    @property
    def inputs(self) -> Tensor:
        """The network's largest continuous input after preprocessing, or else the token embeddings.

        If the regularizer has a `layer`, this is the output of that layer.
        """
        if self._uses_continuous_input:
            return self.replay.continuous_inputs[0]
        _layer, layer_output = self.replay.layer_outputs[0]
        return layer_output

    @property
    def size(self) -> int:
        """The number of examples in the batch."""
        return self.replay.recorded_batch_size

    @property
    def outputs(self) -> Tensor:
        """The prediction that the step passed to its loss."""
        return self.replay.prediction

    def network(self, inputs: Tensor) -> Tensor:
        """Run the network on other inputs. All its other arguments keep their values from the batch.

        Args:
            inputs: Tensor with the shape of `self.inputs`.

        Returns:
            The prediction, with the shape of `self.outputs`.
        """
        replay = self.replay
        original = self.inputs
        if self._uses_continuous_input:
            # Tensors are keyed by `id()`, because `==` compares them elementwise.
            return replay.run_calls(replacements={id(original): inputs}, replay_batch_size=self.size)

        def replace_layer_output(recorded: Tensor, replayed: Tensor) -> Tensor:
            return inputs if recorded is original else replayed

        return replay.run_calls(
            replacements={}, replay_batch_size=self.size, layer_output_fn=replace_layer_output
        )

    def along(self, paths: Paths) -> Tensor:
        """Run the network on points interpolated between the examples of the batch.

        Args:
            paths: Row indices of the endpoints, and the positions of the points between them.

        Returns:
            The predictions for all `paths.nodes.numel()` points, ordered by path and then by node.
        """
        return self.replay.predict_along_paths(paths)

    def format_description(self) -> str:
        """Return a summary of the inferred network, its input and its activation, for the log."""
        names = [call.name for call in self.replay.calls if call.module is not None]
        if len(names) > _MAX_LISTED_MODULES:
            names = [names[0], "...", names[-1]]
        network = " → ".join(names) or "the step"
        layer = self._overrides.layer or "its embeddings"
        source = "inputs" if self._uses_continuous_input else f"the output of {layer},"
        activation = "raw" if self.readout.outputs == "identity" else self.readout.outputs
        return f"{activation} outputs of {network}, along {source} {tuple(self.inputs.shape)}"

    @property
    def _uses_continuous_input(self) -> bool:
        """Whether `inputs` is a network input rather than a layer output.

        A floating-point tensor that accompanies tokens is usually a mask or a label, and is much smaller than
        their embeddings.
        """
        inputs = self.replay.continuous_inputs
        layer_outputs = self.replay.layer_outputs
        if self._overrides.layer is not None or not inputs:
            return False
        if not layer_outputs:
            return True
        _layer, layer_output = layer_outputs[0]
        return inputs[0].numel() > layer_output.numel()

    @property
    def has_replay(self) -> bool:
        """Whether the network has been inferred, which a penalty that only reads `batch` never requires."""
        return "replay" in vars(self)

    @cached_property
    def replay(self) -> Replay:
        """The calls that produce `outputs`, as a function of their inputs."""
        detected = self._detection
        has_explicit_network = self._overrides.network is not None
        replay = Replay(
            detected.calls,
            detected.prediction,
            self._tracer,
            self._layers,
            disable_noise=self._disable_noise,
            has_explicit_network=has_explicit_network,
        )
        self._validate_replay(replay)
        return replay

    def _validate_replay(self, replay: Replay) -> None:
        """Raise unless `replay` has an input to interpolate and one prediction row per example."""
        layer = self._overrides.layer
        if layer is not None and not replay.layer_outputs:
            raise SettingError("layer", f"must name a submodule upstream of the prediction, got {layer!r}.")
        if not replay.recorded_batch_size:
            raise replay.create_error("The network has no tensor argument with one row per example.")
        if replay.prediction.numel() % replay.recorded_batch_size:
            raise replay.create_error(
                "The prediction must have one row per example of the network's input, got shape "
                f"{tuple(replay.prediction.shape)} for {replay.recorded_batch_size} input rows."
            )
        if not replay.continuous_inputs and not replay.layer_outputs:
            raise UnsupportedModelError(
                "Interpolation requires a floating-point input or an nn.Embedding, got only inputs of "
                f"{replay.per_example_inputs[0].dtype}. Pass layer= with the name of the submodule whose "
                "output is to be interpolated."
            )

    @cached_property
    def _detection(self) -> DetectedPrediction:
        """The prediction and its calls, from the `network` override if there is one, else from the trace."""
        inferred = detect_prediction(self._tracer)
        if self._overrides.network is not None:
            return self._detect_explicit_network(self._overrides.network, inferred)
        if inferred is None:
            raise UnsupportedModelError(
                "The step calls no module that returns a non-scalar floating-point tensor with "
                f"requires_grad=True. {NETWORK_ARGUMENT_HINT} For a classifier, also pass outputs='softmax' "
                "or outputs='sigmoid'."
            )
        return inferred

    def _detect_explicit_network(
        self, network: str | Callable, inferred: DetectedPrediction | None
    ) -> DetectedPrediction:
        """Run `network`, and return its output as the prediction.

        The output keeps the targets of `inferred` if both rules hold:

        1. Identity: a named submodule returned the tensor object `inferred.prediction` during the step.
           A function did not run during the step, so this rule does not apply to it.
        2. Shape: the output has the shape of `inferred.prediction`.
        """
        if isinstance(network, str):
            watched_call = self._get_watched_call(network)
            call = self._repeat_submodule_call(watched_call)
            may_share_targets = inferred is not None and _has_output(watched_call, inferred.prediction)
        else:
            call = TracedCall(partial(network, self.module), (self.batch,), {}, module=self.module)
            may_share_targets = True
        completed_call = call.run_and_record(self._layers)
        detected = detect_from_call(self._tracer, completed_call)
        if detected is None:
            raise SettingError(
                "network",
                "must return a floating-point tensor with one row per example, "
                f"got a {type(call.output).__name__} without one.",
            )
        if (
            inferred is not None
            and may_share_targets
            and inferred.prediction.shape == detected.prediction.shape
        ):
            return replace(inferred, prediction=detected.prediction, calls=[call])
        return replace(detected, calls=[call])

    def _get_watched_call(self, name: str) -> TracedCall:
        """Return the first call of the submodule `name`, which the tracer recorded at any depth."""
        watched_calls = self._tracer.watched_calls[self.module.get_submodule(name)]
        if not watched_calls:
            raise SettingError("network", f"must name a submodule that the step calls, got {name!r}.")
        return watched_calls[0]

    def _repeat_submodule_call(self, watched_call: TracedCall) -> TracedCall:
        """Return a call of the same submodule, whose arguments count as the batch."""
        submodule: Any = watched_call.function
        # FSDP's hooks all-gather the weights. Other hooks must not run again.
        function: Any = submodule if isinstance(submodule, FSDPModule) else submodule.forward
        for tensor in list_tensors((watched_call.args, watched_call.kwargs)):
            self._tracer.batch_tensors[id(tensor)] = tensor
        return TracedCall(function, watched_call.args, watched_call.kwargs, module=submodule)

    @cached_property
    def _supervision(self) -> Supervision:
        """The readout and the targets. A loss that the predicting module computes takes precedence."""
        detected = self._detection
        call = detected.inner_loss_call
        if call is None:
            return detected.supervision
        inner_loss = self.history.inner_losses.find_loss(call, detected.prediction)
        if inner_loss is None:
            return detected.supervision
        return inner_loss.create_supervision(call, detected.prediction)

    @property
    def readout(self) -> Readout:
        """The activation and the class axis of `outputs`."""
        inferred = self._supervision.readout
        override = self._overrides.outputs
        if override is None or override == inferred.outputs:
            return inferred
        return replace(create_softmax_readout(self.outputs), outputs=override)

    @property
    def targets(self) -> MixedTargets:
        """The `(weight, target)` pairs of the prediction, as in mixup. Empty if the trace has no targets.

        They are aligned with `outputs`, so a causal language model's labels are shifted. An ignored position
        has the class index -100.
        """
        if self._supervision.has_class_indices and self.readout.outputs != "softmax":
            # `outputs` overrides the softmax. Other activations need elementwise targets, not indices.
            return []
        return self._supervision.targets

    @cached_property
    def target_weights(self) -> Tensor | None:
        """The detached, relative weight that the loss gives each target, or None if all weights are 1.

        It is the product of the loss's `weight` and `pos_weight` and of any factor that the step applies to
        a loss with `reduction="none"`, and is 0 at ignored positions. It has the shape of the targets,
        without the class axis of soft labels. To avoid a synchronization, class indices on an accelerator
        always have weights.
        """
        return self._supervision.compute_target_weights(self.loss) if self.targets else None

    def compute_loss_term(self) -> float | None:
        """Return the value that the prediction's loss function contributes to `loss`, or None if unknown."""
        return None if self.loss is None else self._supervision.compute_loss_term(self.loss)

    @property
    def label_smoothing(self) -> float:
        """The `label_smoothing` of the loss, in [0, 1]. `targets` are not smoothed."""
        return self._supervision.label_smoothing

    @property
    def has_squared_loss(self) -> bool:
        return self._supervision.loss_function is F.mse_loss

    @property
    def is_regression(self) -> bool:
        """Whether the outputs are raw values or reconstructions rather than class probabilities."""
        if self.readout.outputs == "identity":
            return True
        if self.readout.outputs == "softmax":
            return False
        return self._is_reconstruction

    @property
    def _is_reconstruction(self) -> bool:
        """Whether sigmoid outputs have one target per input element, as in an autoencoder."""
        if not self.targets:
            return False
        _weight, target = self.targets[0]
        input_element_count = self.inputs.numel()
        # With one input element per example, binary labels also have the element count of the inputs.
        has_multiple_features = input_element_count > self.size
        return has_multiple_features and target.numel() == input_element_count

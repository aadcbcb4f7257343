"""One-time checks that a replay computes the function that the step trains.

A *replay* repeats the recorded calls that produced a training step's prediction, on other inputs. A penalty
uses it to evaluate the network between two examples, which is meaningful only if each row of the prediction
is a deterministic function of the same row of the input. The checks test this numerically: they repeat,
permute and add rows, and compare the predictions.
"""

import torch
from torch import Tensor, nn

from nflkit.exceptions import UnsupportedModelError
from nflkit.tracing.recomputation import is_reentrant, may_recompute
from nflkit.tracing.replay import Replay
from nflkit.utils.module_state import list_submodules, use_eval_mode
from nflkit.utils.pytree import collect_autograd_nodes

# Close predictions differ by at most these fractions of their spread over the batch and of their norm.
_SPREAD_TOLERANCE = 0.05
_NORM_TOLERANCE = 1e-5
_SINGLE_EXAMPLE_TOLERANCE = 1e-2  # absolute, since one output near 0 gives no scale for rounding errors
_MIN_PROBABILITY_SUM = 0.3  # mean row sum above which values in [0, 1] count as probabilities
_MIN_NEGATIVE_FRACTION = 0.2  # fraction of negative values above which a prediction counts as logits


def check_replay(replay: Replay, module: nn.Module) -> None:
    """Raise `UnsupportedModelError` unless `replay` is a differentiable function of single examples."""
    script_modules = list_submodules(module, torch.jit.ScriptModule)
    if script_modules:
        raise UnsupportedModelError(
            f"TorchScript modules are not supported, got {script_modules[0].original_name}: the penalty's "
            "forward passes would update their running statistics. Use the original module, with "
            "torch.compile for speed."
        )
    if any(call.in_autograd_function for call in replay.calls):
        raise UnsupportedModelError(
            "The step directly calls a reentrant checkpoint or another autograd Function, which would block "
            "the penalty's gradient. Move the call into a module's forward."
        )
    with use_eval_mode(module), torch.compiler.set_stance("force_eager"), torch.no_grad():
        check_row_independence(replay)


def check_row_independence(replay: Replay) -> None:
    """Check in eval mode that the replay maps each example independently and deterministically.

    Sets `replay.disable_noise` if two replays of the same inputs differ.
    """
    predictions = _predict_deterministically(replay)
    if not _are_predictions_close(predictions, _predict_with_shift(replay, 1)):
        raise replay.create_error(
            "Axis 0 of the network's input must index independent examples, but permuting the rows of shape "
            f"{tuple(replay.per_example_inputs[0].shape)} changes their predictions."
        )
    if _are_probabilities(predictions) and _are_logits(replay.prediction):
        raise UnsupportedModelError(
            "The network must return the same kind of output in both modes, but returns logits in train mode "
            "and probabilities in eval mode. Return logits in both modes, or set network= to the name of the "
            "submodule that returns them."
        )


def check_single_example(replay: Replay, module: nn.Module) -> None:
    """Check that a second row does not change the prediction of a replay with one example."""
    inputs = {id(tensor): torch.cat([tensor, tensor.flip(-1)]) for tensor in replay.per_example_inputs}
    with use_eval_mode(module), torch.compiler.set_stance("force_eager"), torch.no_grad():
        expected = _predict_with_shift(replay, 0)
        actual = replay.run_calls(inputs, 2).reshape(2, -1)[:1].float()
    error = (actual - expected).nan_to_num(0, 0, 0).norm()
    if error > _SPREAD_TOLERANCE * expected.nan_to_num(0, 0, 0).norm() + _SINGLE_EXAMPLE_TOLERANCE:
        raise replay.create_error(
            "Axis 0 of the network's input must index independent examples, but adding a row to shape "
            f"{tuple(replay.per_example_inputs[0].shape)} changes the prediction of the first."
        )


def _predict_deterministically(replay: Replay) -> Tensor:
    """Return the replayed predictions, after disabling noise if two replays differ."""
    predictions = _predict_with_shift(replay, 0)
    if torch.allclose(predictions, _predict_with_shift(replay, 0), rtol=1e-2, atol=1e-4, equal_nan=True):
        return predictions
    replay.disable_noise = True
    predictions = _predict_with_shift(replay, 0)
    if not _are_predictions_close(predictions, _predict_with_shift(replay, 0)):
        raise UnsupportedModelError(
            "The network must be deterministic in eval mode, but two forward passes on the same inputs "
            "differ. Draw its random numbers only `if self.training`."
        )
    return predictions


def _predict_with_shift(replay: Replay, shift: int) -> Tensor:
    """Replay the batch with its rows rotated by `shift`. Return flat predictions in the original order."""
    inputs = {id(tensor): tensor.roll(shift, 0) for tensor in replay.per_example_inputs}
    predictions = replay.run_calls(inputs, replay.recorded_batch_size).reshape(replay.recorded_batch_size, -1)
    return predictions.roll(-shift, 0).float()


def _are_predictions_close(first: Tensor, second: Tensor) -> bool:
    """Compare `(examples, outputs)` predictions, with a tolerance relative to their variation."""
    first = first.nan_to_num(0, 0, 0)
    second = second.nan_to_num(0, 0, 0)
    spread = (first - first.mean(0)).norm()
    tolerance = _SPREAD_TOLERANCE * spread + _NORM_TOLERANCE * first.norm()
    return bool((first - second).norm() <= tolerance)


def _are_probabilities(predictions: Tensor) -> bool:
    is_in_unit_interval = predictions.min() >= 0 and predictions.max() <= 1
    return bool(is_in_unit_interval and predictions.sum(1).mean() > _MIN_PROBABILITY_SUM)


def _are_logits(predictions: Tensor) -> bool:
    return bool((predictions < 0).float().mean() > _MIN_NEGATIVE_FRACTION)


def check_checkpointing(penalty: Tensor, replay: Replay | None, world_size: int) -> bool:
    """Return whether backward may recompute the penalty's forward passes. Raise if unsupported.

    Args:
        penalty: The penalty, with its autograd graph.
        replay: The replay that computed it, if any.
        world_size: Number of training processes.
    """
    nodes = collect_autograd_nodes(penalty)
    if not any(map(may_recompute, nodes)):
        return False
    if any(map(is_reentrant, nodes)) and world_size > 1:
        raise UnsupportedModelError(
            "Reentrant activation checkpointing cannot run a layer twice per step in distributed training, "
            f"got world_size={world_size}. Pass use_reentrant=False to checkpoint."
        )
    if replay is not None and (replay.disable_noise or replay.may_recompute_layers):
        raise UnsupportedModelError(
            "Activation checkpointing would recompute the penalty's forward passes without the interpolated "
            "embeddings, or with noise. Checkpoint only the subsequent layers, or only `if self.training` "
            "and with use_reentrant=False."
        )
    return True

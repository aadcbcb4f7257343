import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit.tracing.tracer import StopStep, Tracer


@pytest.fixture
def tracer():
    network = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    return Tracer(network, (torch.randn(6, 4), torch.randint(3, (6,))))


def list_call_names(tracer):
    return [call.name for call in tracer.calls]


def test_outermost_module_call_is_one_entry(tracer):
    with tracer.record_step():
        tracer.root(tracer.batch[0])
    assert list_call_names(tracer) == ["Sequential"]


def test_only_functions_of_parameters_are_recorded(tracer):
    with tracer.record_step():
        tracer.root[0](tracer.batch[0].abs()).relu()
    assert list_call_names(tracer) == ["Linear", "relu"]


def test_tracing_leaves_output_unchanged(tracer):
    with tracer.record_step():
        actual = tracer.root(tracer.batch[0]).softmax(1)
    assert torch.equal(actual, tracer.root(tracer.batch[0]).softmax(1))


def test_loss_is_recorded_with_its_options_and_output(tracer):
    inputs, labels = tracer.batch
    with tracer.record_step():
        logits = tracer.root(inputs)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
    (traced_loss,) = tracer.losses
    assert traced_loss.prediction is logits
    assert traced_loss.targets[0][1] is labels
    assert traced_loss.options["label_smoothing"] == 0.1
    assert traced_loss.output is loss


def test_prediction_is_found_in_second_argument_of_loss(tracer):
    with tracer.record_step():
        prediction = tracer.root(tracer.batch[0])
        F.mse_loss(torch.zeros(6, 3), prediction)
    assert tracer.losses[0].prediction is prediction


def test_step_stops_at_softmax_loss(tracer):
    tracer.stop_at_loss = True
    with pytest.raises(StopStep), tracer.record_step():
        F.cross_entropy(tracer.root(tracer.batch[0]), tracer.batch[1])


def test_untraced_function_is_not_recorded(tracer):
    with tracer.record_step():
        tracer.run_untraced(lambda: tracer.root(tracer.batch[0]).relu())
    assert tracer.calls == []


def test_nested_call_of_watched_module_is_recorded(tracer):
    tracer.watched_calls[tracer.root[2]] = []
    with tracer.record_step():
        logits = tracer.root(tracer.batch[0])
    assert tracer.watched_calls[tracer.root[2]][0].output is logits


def test_assignment_into_buffer_records_its_initial_value(tracer):
    with tracer.record_step():
        buffer = torch.zeros(6, 3)
        buffer[:] = tracer.root(tracer.batch[0])
    assert list_call_names(tracer) == ["Sequential", "clone", "__setitem__"]
    assert not tracer.calls[1].args[0].any()


def test_positions_and_square_masks_are_not_per_example(tracer):
    with tracer.record_step():
        inputs = tracer.batch[0] * 2
        initial_state = torch.zeros(6, 2)
        candidates = [torch.arange(6), inputs, torch.ones(6, 6).triu(), initial_state]
    selected = tracer.select_per_example_tensors(candidates)
    assert list(map(id, selected)) == [id(inputs), id(initial_state)]


def test_modules_are_restored_after_exception(tracer):
    with pytest.raises(RuntimeError, match="shapes"), tracer.record_step():
        tracer.root(torch.zeros(1, 9))
    assert not any("forward" in vars(module) for module in tracer.root.modules())

"""The weight follows the smallest of three limits on memorization. Expected values are computed by hand."""

import math

import pytest
import torch

from nflkit.functional.adaptive_weight import AdaptiveWeight, EpochSize

EXAMPLE_COUNT = 200
BATCH_SIZE = 20


def simulate_epochs(losses, parameter_count=10**6, augmented=False, is_truncated=False, adaptive=None):
    """Return the weight after each epoch, whose batches all have the corresponding loss."""
    adaptive = adaptive or AdaptiveWeight()
    inputs = torch.arange(float(EXAMPLE_COUNT)).unsqueeze(1)
    weights = []
    for loss in losses:
        epoch_inputs = inputs[torch.randperm(EXAMPLE_COUNT)] + augmented * torch.rand(EXAMPLE_COUNT, 1)
        batches = epoch_inputs.split(BATCH_SIZE)
        for batch_index, batch in enumerate(batches):
            if adaptive.needs_batch(batch_index):
                adaptive.record_batch(
                    [batch], torch.tensor(loss) if adaptive.needs_loss(batch_index) else None
                )
        adaptive.finish_epoch(EpochSize(len(batches), 1, parameter_count, is_truncated))
        weights.append(adaptive.weight)
    return weights


def test_weight_grows_with_epoch_count_up_to_maximum():
    weights = simulate_epochs([5.0, 4.0, *[1.0] * 12])
    expected = [0, 0, 0, 0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.05, 1.2, 1.2, 1.2]
    assert weights == pytest.approx(expected, abs=1e-6)


def test_weight_follows_loss_decrease_since_second_epoch():
    assert simulate_epochs([3.0, 1.0, *[0.7] * 20, 0.9])[-2:] == pytest.approx([0.3, 0], abs=1e-6)


def test_weight_is_limited_by_parameters_per_example():
    assert simulate_epochs([5.0, 4.0, *[1.0] * 20], parameter_count=800)[-1] == pytest.approx(0.6)


def test_weight_is_limited_by_training_loss():
    assert simulate_epochs([5.0, 4.0, *[0.02] * 20])[-1] == pytest.approx(0.03)


def test_augmented_inputs_take_ten_times_as_many_epochs_and_need_a_low_loss():
    weights = simulate_epochs([5.0, 4.0, *[0.5] * 48], augmented=True)
    assert [weights[38], weights[49]] == pytest.approx([0, 0.15 / math.e], abs=1e-6)


def test_new_inputs_of_truncated_epochs_get_no_weight():
    assert not any(simulate_epochs([5.0, 4.0, *[0.5] * 60], augmented=True, is_truncated=True))


def test_multi_label_losses_are_summed_over_labels():
    weights = simulate_epochs([0.9, 0.53, *[0.5] * 20], adaptive=AdaptiveWeight(label_count=10))
    assert weights[-1] == pytest.approx(0.3, 1e-4)


def test_non_finite_loss_gives_zero_weight_and_no_reference():
    weights = simulate_epochs([3.0, math.nan, 4.0, *[1.0] * 12, math.inf])
    assert weights[-2:] == [1.2, 0]


def test_no_batch_is_needed_if_network_cannot_overfit():
    adaptive = AdaptiveWeight()
    simulate_epochs([3.0, 2.0], parameter_count=10, adaptive=adaptive)
    assert not any(adaptive.needs_batch(batch_index) for batch_index in range(10))

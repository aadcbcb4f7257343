import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit import CutMix, InputError
from tests.helpers.mlp_modules import assert_same_weights
from tests.helpers.step_modules import StepModule, train_on_batches

LABELS = torch.tensor([0, 1, 2, 2])


def create_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 10, 3))


def compute_loss(module, batch):
    return F.cross_entropy(module.network(batch[0]), batch[1])


def train_and_record_inputs(images):
    """Return the trained module, and the images that it received in each of six steps."""
    module = StepModule(create_classifier, compute_loss)
    received = []
    module.network[0].register_forward_pre_hook(lambda _, args: received.append(args[0]))
    train_on_batches(module, [(images, LABELS)] * 6, CutMix())
    return module, received[-6:]


def test_cutmix_weights_targets_by_pasted_pixels():
    images = torch.randn(4, 3, 8, 10)
    actual, received = train_and_record_inputs(images)
    batches = []
    for mixed in received:
        pasted_fraction = (mixed != images).float().mean()
        one_hot = F.one_hot(LABELS).float()
        batches.append((mixed, one_hot.lerp(one_hot.flip(0), pasted_fraction)))
    assert_same_weights(actual, train_on_batches(StepModule(create_classifier, compute_loss), batches), 1e-5)


@pytest.mark.parametrize("channel_axis", [1, 3])
def test_cutmix_pastes_one_box_from_reversed_batch(channel_axis):
    images = torch.randn(4, 3, 8, 10)
    _, received = train_and_record_inputs(images.movedim(1, channel_axis))
    mixed_batches = torch.stack([mixed.movedim(channel_axis, 1) for mixed in received])
    is_pasted = mixed_batches[:, :1, :1] != images[:1, :1]
    boxes = is_pasted.any(-1, keepdim=True) & is_pasted.any(-2, keepdim=True)
    assert boxes.any()
    assert torch.equal(mixed_batches, torch.where(boxes, images.flip(0), images))


@pytest.mark.parametrize("shape", [(4, 240), (4, 24, 10)])
def test_cutmix_rejects_inputs_that_are_not_images(shape):
    with pytest.raises(InputError, match="CutMix requires a network input of images"):
        train_on_batches(
            StepModule(create_classifier, compute_loss), [(torch.randn(shape), LABELS)], CutMix()
        )


def test_cutmix_rejects_dense_targets():
    batch = torch.randn(4, 3, 8, 10), torch.randint(2, (4, 8, 10))
    with pytest.raises(InputError, match="Use Mixup for dense targets"):
        train_on_batches(StepModule(lambda: nn.Conv2d(3, 2, 1), compute_loss), [batch], CutMix())

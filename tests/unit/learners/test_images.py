import pytest
import timm
import torch
from PIL import Image
from torch import nn

from nflkit.data.image.datasets import ImageDataset, LabeledImages
from nflkit.data.image.decoding import choose_format
from nflkit.learners import images as image_learners
from nflkit.learners import linear_probe
from nflkit.learners.convnet import ConvnetBudget, is_flip_invariant
from nflkit.learners.images import fit_image_candidates

CPU = torch.device("cpu")
TINY_BACKBONE = "timm/test_vit"


@pytest.fixture(autouse=True)
def reduce_budget(monkeypatch):
    budget = ConvnetBudget(width=4, max_side=12, max_epochs=20, max_examples=10_000)
    monkeypatch.setattr(image_learners, "CPU_BUDGET", budget)


@pytest.fixture
def tiny_backbone(monkeypatch):
    """Replace the backbone by a small one with random weights."""
    monkeypatch.setattr(linear_probe, "BACKBONE", TINY_BACKBONE)
    monkeypatch.setattr(linear_probe, "REDUCED_IMAGE_SIZE", 32)
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **options: create_model(name, **options))


def draw_images(image_count, shape, seed=0):
    """The label is whether the image is bright."""
    labels = torch.arange(image_count) % 2
    noise = torch.randint(100, (image_count, *shape), generator=torch.Generator().manual_seed(seed))
    return (noise + 150 * labels.view(-1, 1, 1, 1)).byte(), labels


def create_dataset(images, labels):
    return ImageDataset(LabeledImages(images, labels), choose_format(images, 224, 1.0))


def compute_error(model, shape):
    images, labels = draw_images(40, shape, seed=1)
    return float((model(images / 255).argmax(1) != labels).float().mean())


@pytest.mark.parametrize("shape", [(1, 10, 12), (1, 30, 20), (1, 3, 3)])
def test_stored_convnet_classifies_greyscale_images(shape, save_and_load):
    (candidate,) = fit_image_candidates(create_dataset(*draw_images(64, shape)), 2, device=CPU)
    assert compute_error(save_and_load(candidate), shape) == 0


def test_stored_linear_head_classifies_streamed_colour_images(tiny_backbone, save_and_load, tmp_path):
    images, labels = draw_images(30, (3, 16, 16))
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)

    (candidate,) = fit_image_candidates(create_dataset(paths, labels), 2, device=CPU)

    assert "held-out images" in candidate.assumptions[0]
    assert compute_error(save_and_load(candidate), (3, 16, 16)) == 0


def test_inaccurate_linear_head_adds_a_convnet(tiny_backbone):
    images, _ = draw_images(30, (3, 8, 8))
    dataset = create_dataset(images, torch.arange(30) % 3)
    candidates = fit_image_candidates(dataset, 3, device=CPU)
    assert [candidate.classifier_args["network"] for candidate in candidates] == [
        TINY_BACKBONE,
        "fast_convnet",
    ]


def test_failed_download_falls_back_to_a_convnet(monkeypatch):
    def fail_download(*args, **kwargs):
        raise ConnectionError("the hub is unreachable")

    messages = []
    monkeypatch.setattr(timm, "create_model", fail_download)
    monkeypatch.setattr(image_learners.log, "warning", lambda text, *args: messages.append(text % args))
    (candidate,) = fit_image_candidates(create_dataset(*draw_images(20, (3, 8, 8))), 2, device=CPU)
    assert (candidate.name, candidate.assumptions) == ("convnet", [])
    assert "the hub is unreachable" in messages[0]


@pytest.mark.parametrize(("shape", "expected"), [((1, 2, 1), True), ((1, 1, 2), False)])
def test_flips_are_used_only_if_they_preserve_the_class(shape, expected):
    labels = torch.tensor([0, 1])
    pixels = torch.eye(2, dtype=torch.uint8).view(2, *shape)
    assert is_flip_invariant(nn.Flatten(), pixels, labels) == expected


@pytest.mark.pretrained
def test_default_backbone_is_stored_with_its_weights(save_and_load):
    images, labels = draw_images(20, (3, 32, 32))
    (candidate,) = fit_image_candidates(create_dataset(images, labels), 2, device=CPU)
    assert "dinov2" in candidate.name
    torch.testing.assert_close(save_and_load(candidate)(images[:2] / 255), candidate.model(images[:2] / 255))

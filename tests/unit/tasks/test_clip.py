"""CLIP fine-tuning on a tiny model with random weights, compared with open_clip."""

from pathlib import Path

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import nflkit
from nflkit import CLIPFinetuner, EDRegularizer, InputError, ShiftedImageData
from nflkit.data.image.datasets import ImageDataset, LabeledImages
from tests.helpers import create_quiet_trainer
from tests.helpers.clip import CLASS_NAMES, compute_logits, create_data


def create_finetuner(clip_weights, **options):
    return CLIPFinetuner(
        CLASS_NAMES, "tiny", clip_weights, **{"lr": 1e-2, "templates": ["a {}", "very {}"]} | options
    )


def compute_reference_logits(network, pretrained, files, names, templates, head=None):
    model, _, preprocess = open_clip.create_model_and_transforms(network, pretrained)
    images = torch.stack([preprocess(Image.open(file)) for file in files])
    tokenizer = open_clip.get_tokenizer(network)
    with torch.no_grad():
        features = model.eval().encode_image(images, normalize=True)
        if head is not None:
            return F.linear(features, **head)
        prompts = [tokenizer([template.format(name) for template in templates]) for name in names]
        texts = torch.stack([model.encode_text(tokens, normalize=True).mean(0) for tokens in prompts])
        return model.logit_scale.exp() * features @ F.normalize(texts).T


@pytest.mark.parametrize("tune", ["full", "linear", 1, 2])
def test_zero_shot_logits_match_open_clip(clip_weights, sketch_directory, tune):
    shifted = create_data(shifts={"sketch": sketch_directory}).test_dataloader()["sketch"].dataset
    expected = compute_reference_logits(
        "tiny", clip_weights, shifted.images, CLASS_NAMES, ["a {}", "very {}"]
    )
    torch.testing.assert_close(
        compute_logits(create_finetuner(clip_weights, tune=tune), shifted), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("tune", ["full", "linear", 2])
def test_interpolation_curve_matches_open_clip_with_exported_weights(clip_weights, sketch_directory, tune):
    model = create_finetuner(clip_weights, tune=tune, alphas=[0.3], head_lr=0.1)
    data = create_data(shifts={"sketch": sketch_directory})
    trainer = create_quiet_trainer(max_epochs=4, callbacks=[EDRegularizer(0.8)])
    trainer.fit(model, data)
    [results, *_] = trainer.test(model, data, verbose=False)
    model.export("out")

    shifted = data.test_dataloader()["sketch"].dataset
    head = load_file("out/head.safetensors")
    zero_shot = compute_reference_logits(
        "tiny", clip_weights, shifted.images, CLASS_NAMES, ["a {}", "very {}"]
    )
    tuned = compute_reference_logits("tiny", "out/open_clip.safetensors", shifted.images, None, None, head)
    initial_weights = load_file(clip_weights)
    tuned_weights = load_file("out/open_clip.safetensors")
    save_file(
        {name: 0.7 * initial_weights[name] + 0.3 * tuned_weights[name] for name in initial_weights},
        "between.safetensors",
    )
    head = {"weight": 0.7 * model.zero_shot + 0.3 * head["weight"], "bias": 0.3 * head["bias"]}
    interpolated = compute_reference_logits("tiny", "between.safetensors", shifted.images, None, None, head)
    for index, expected in enumerate([zero_shot, interpolated, tuned]):
        with model.interpolated(model.alphas[index]):
            torch.testing.assert_close(compute_logits(model, shifted), expected, atol=1e-3, rtol=0)
        restricted_predictions = 2 * expected[:, [0, 2]].argmax(1)
        assert (
            model.curve.accuracies["sketch"][index]
            == (restricted_predictions == shifted.labels).double().mean()
        )
    assert trainer.callback_metrics["test/shifted/accuracy"] == model.curve.accuracies["sketch"][-1]
    assert results["test/accuracy"] == pytest.approx(model.curve.accuracies["test"][-1])
    assert results["test/accuracy"] > 0.6

    changed = {
        name for name in initial_weights if not torch.equal(initial_weights[name], tuned_weights[name])
    }
    blocks = {name.split(".")[3] for name in changed if "resblocks" in name}
    assert all(name.startswith("visual.") for name in changed)
    assert blocks == {"full": {"0", "1", "2"}, "linear": set(), 2: {"1", "2"}}[tune]


@pytest.mark.parametrize("tune", ["linear", 1])
def test_cache_avoids_repeated_passes_without_changing_trained_weights(clip_weights, image_directory, tune):
    def train_finetuner(*callbacks, augment=(), **options):
        torch.manual_seed(0)
        model = create_finetuner(clip_weights, tune=tune, **options)
        batch_sizes = []
        model.clip.visual.conv1.register_forward_hook(
            lambda _, inputs, output: batch_sizes.append(len(output))
        )
        create_quiet_trainer(max_epochs=3, callbacks=list(callbacks)).fit(model, create_data(augment=augment))
        return model, sum(batch_sizes)

    (cached, cached_image_count) = train_finetuner()
    (uncached, uncached_image_count) = train_finetuner(cache_gb=0)
    assert cached_image_count == 60
    assert uncached_image_count >= 180
    torch.testing.assert_close(cached.state_dict(), uncached.state_dict(), atol=2e-3, rtol=0)
    assert len(train_finetuner(augment=["flip"])[0].cache) == 6  # the validation images

    regularized, _ = train_finetuner(EDRegularizer(0.8, start=0))
    assert len(regularized.cache) == 60
    assert not torch.allclose(regularized.head.weight, cached.head.weight, atol=1e-3)
    torch.testing.assert_close(
        regularized.head.weight,
        train_finetuner(EDRegularizer(0.8, start=0), cache_gb=0)[0].head.weight,
        atol=2e-3,
        rtol=0,
    )


def test_loading_frozen_weights_invalidates_cache(clip_weights, image_directory):
    model = create_finetuner(clip_weights, tune="linear")
    trainer = create_quiet_trainer()
    [before] = trainer.validate(model, create_data(), verbose=False)
    model.clip.load_state_dict(open_clip.create_model("tiny").state_dict())
    assert trainer.validate(model, create_data(), verbose=False)[0]["val/loss"] != before["val/loss"]


def test_linear_tuning_leaves_resnet_encoder_unchanged(clip_weights, image_directory):
    model = CLIPFinetuner(CLASS_NAMES, "tiny-resnet", False, "linear")
    initial_state = {name: tensor.clone() for name, tensor in model.clip.state_dict().items()}
    create_quiet_trainer(max_epochs=1).fit(model.train(), create_data(image_size=32))
    torch.testing.assert_close(model.clip.state_dict(), initial_state, atol=0, rtol=0)


def test_zero_interpolation_restores_fully_tuned_resnet_encoder(clip_weights, image_directory):
    model = CLIPFinetuner(CLASS_NAMES, "tiny-resnet", False, "full", lr=1e-2)
    data = create_data(image_size=32)
    zero_shot = compute_logits(model, data.datasets["test"])
    create_quiet_trainer(max_epochs=1).fit(model.train(), data)
    with model.interpolated(0):  # restores the initial BatchNorm statistics
        assert torch.equal(compute_logits(model, data.datasets["test"]), zero_shot)


def test_block_tuning_rejects_encoder_without_blocks(clip_weights):
    with pytest.raises(InputError, match="no blocks"):
        CLIPFinetuner(CLASS_NAMES, "tiny-resnet", False, 1)


def test_finetuner_rejects_different_class_order(clip_weights, image_directory):
    with pytest.raises(InputError, match="in its order: blue, green, red"):
        create_quiet_trainer().test(CLIPFinetuner(CLASS_NAMES[::-1], "tiny", clip_weights), create_data())


def test_finetuner_rejects_normalized_images(clip_weights):
    with pytest.raises(InputError, match="normalizes them itself"):
        create_finetuner(clip_weights)(torch.randn(2, 3, 16, 16))


def test_finetuner_rejects_manually_unfrozen_parameters(clip_weights, image_directory):
    with pytest.raises(InputError, match="Choose them with tune"):
        create_quiet_trainer(max_epochs=1).fit(
            create_finetuner(clip_weights, tune=1).requires_grad_(), create_data()
        )


def test_prompt_names_are_derived_from_class_names(clip_weights):
    model = CLIPFinetuner(["n01440764", "art_deco", "7"], "tiny", clip_weights, class_names={"7": "sneaker"})
    assert model.prompt_names == ["tench", "art deco", "sneaker"]


@pytest.mark.pretrained
def test_pretrained_zero_shot_logits_match_open_clip():
    sample = nflkit.ImageData("sample")
    pixels, labels = sample.datasets["test"].__getitems__(list(range(24)))
    for index, image in enumerate(pixels):
        Path("images", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"images/{index % 2}/{index:02}.png")
    files = sorted(Path("images").glob("*/*"), key=lambda file: file.name)
    model = CLIPFinetuner(sample.classes, "ViT-B-32", "openai", tune=2, templates=["a photo of a {}."])
    actual = compute_logits(
        model, ImageDataset(LabeledImages(files, labels), ShiftedImageData("images").image_format)
    )
    expected = compute_reference_logits(
        "ViT-B-32-quickgelu", "openai", files, sample.classes, ["a photo of a {}."]
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (actual.argmax(1) == labels).float().mean() > 0.4


@pytest.mark.parametrize("cache_gb", [-1, float("nan")])
def test_invalid_cache_capacity_is_rejected(clip_weights, cache_gb):
    with pytest.raises(InputError, match=f"cache_gb.*at least 0, got {cache_gb}"):
        create_finetuner(clip_weights, cache_gb=cache_gb)

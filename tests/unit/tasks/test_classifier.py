import pytest
import timm
import torch
from torch import nn
from torchvision import models

from nflkit import Classifier, ImageData, InputError
from tests.helpers import TinyNet, create_quiet_trainer


def test_googlenet_training_matches_reference_loop():
    torch.manual_seed(0)
    model = Classifier("googlenet", 10, network_args={"dropout": 0.0}, warmup=0).double()
    reference = models.googlenet(num_classes=10, aux_logits=False, init_weights=False, dropout=0.0).double()
    reference.load_state_dict(model.network.state_dict())
    batches = [(torch.rand(6, 3, 32, 32, dtype=torch.float64), torch.randint(10, (6,))) for _ in range(2)]
    create_quiet_trainer(max_epochs=1, precision="64-true").fit(
        model, torch.utils.data.DataLoader(batches, None)
    )

    groups = [{"params": [p], "weight_decay": 0.05 * (p.ndim > 1)} for p in reference.parameters()]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference(2 * images - 1), labels).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.network.state_dict(), reference.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "squeezenet1_1",
        "shufflenet_v2_x0_5",
        "timm/resnet10t",
        "vit_tiny_patch16_224",
        "test_convnext",
    ],
)
def test_named_network_accepts_grayscale_images(name):
    logits = Classifier(name, 7, input_shape=(1, 32, 32))(torch.rand(2, 1, 32, 32))
    assert logits.shape == (2, 7)


@pytest.mark.parametrize("name", ["googlenet", "squeezenet1_1"])
def test_pretrained_network_matches_torchvision(name, monkeypatch):
    options = {"init_weights": False} if name == "googlenet" else {}
    state = models.get_model(name, **options).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: state)
    weights = models.get_model_weights(name).DEFAULT
    reference = models.get_model(name, weights=weights).eval()
    images = torch.rand(1, 3, 224, 224)
    model = Classifier(name, 1000, pretrained=True).eval()
    torch.testing.assert_close(
        model(images), reference(weights.transforms(resize_size=224)(images)), atol=1e-5, rtol=1e-4
    )

    model_with_new_head = Classifier(name, 3, pretrained=True)
    assert model_with_new_head(torch.rand(2, 1, 28, 28)).shape == (2, 3)
    assert torch.equal(next(model_with_new_head.parameters()), next(reference.parameters()))


def test_pretrained_timm_network_keeps_its_preprocessing(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kwargs: create_model(name, **kwargs))
    model = Classifier("timm/resnet18.a1_in1k", 3, input_shape=(1, 28, 28), pretrained=True)
    preprocessed = model.preprocessing(torch.zeros(1, 1, 28, 28))
    assert preprocessed.shape == (1, 3, 224, 224)
    torch.testing.assert_close(
        preprocessed[0, :, 0, 0], -torch.tensor([0.485 / 0.229, 0.456 / 0.224, 0.406 / 0.225])
    )


def test_auxiliary_heads_receive_gradients():
    model = Classifier("googlenet", 3, network_args={"aux_logits": True})
    model.log = lambda *args, **kwargs: None
    model.training_step((torch.rand(2, 3, 32, 32), torch.tensor([0, 1]))).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_reported_metrics_cover_whole_test_set(image_directory):
    torch.manual_seed(0)
    model = Classifier(TinyNet(3)).eval()
    data = ImageData(image_directory, batch_size=4)
    [metrics] = create_quiet_trainer().test(model, data, verbose=False)
    images = data.datasets["test"].images / 255
    labels = data.datasets["test"].labels
    assert metrics["test/accuracy"] == pytest.approx(
        (model(images).argmax(1) == labels).float().mean().item()
    )
    assert metrics["test/loss"] == pytest.approx(nn.functional.cross_entropy(model(images), labels).item())


def test_gradient_clipping_works_with_mixed_precision(image_directory):
    model = Classifier(TinyNet(3))
    initial_weight = model.network[0].weight.clone()
    create_quiet_trainer(max_steps=2, precision="bf16-mixed", gradient_clip_val=1.0).fit(
        model, ImageData(image_directory)
    )
    assert not torch.equal(initial_weight, model.network[0].weight)


def test_unknown_network_error_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean 'googlenet'"):
        Classifier("GoogleNet1", 10)

"""The regimes on CIFAR-10 and Fashion-MNIST."""

from functools import cache
from pathlib import Path

import timm
import torch
from sklearn.metrics import average_precision_score, balanced_accuracy_score, jaccard_score
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.regimes.problem import (
    Problem,
    Source,
    Task,
    compute_outputs,
    create_classification_problem,
    create_loader,
    create_mlp,
)
from nflkit import Classifier, ImageData
from nflkit.config.recipe import Recipe
from nflkit.data.image.augmentation import crop_randomly, flip_randomly

CIFAR = "cifar10"
FASHION = "fashion-mnist"
IS_PRETRAINED = True
CLASS_COUNT = 10
TRAIN_SIZE = 4096
SHIRT_CLASS = 6
SHIRT_LIKE_CLASSES = torch.tensor([0, 2, 3, 4])

Examples = tuple[Tensor, Tensor]


@cache
def read_splits(path: Path) -> dict[str, Examples]:
    """Return the pixels and labels of each split. The training images are in a fixed random order."""
    datasets = ImageData(path, val_fraction=1 / 6).datasets
    return {name: (dataset.images, dataset.labels) for name, dataset in datasets.items()}


def load_examples(source: Source, name: str, train_size: int = TRAIN_SIZE) -> tuple[Examples, Examples]:
    """Return the training examples and the scored examples, with pixels in [-1, 1]."""
    splits = read_splits(source.directory / name)
    train_images, train_labels = splits["train"]
    scored_images, scored_labels = splits[source.split]
    train = train_images[:train_size] / 127.5 - 1, train_labels[:train_size]
    return train, (scored_images / 127.5 - 1, scored_labels)


def augment_images(images: Tensor) -> Tensor:
    return flip_randomly(crop_randomly(images))


def create_convolution_block(input_channels: int, output_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


def create_vit(source: Source, augmented: bool) -> Problem:
    settings = Recipe.read("ed_vit").resolve_stages()["plain"]["model"]["init_args"]
    network = Classifier(**settings, num_classes=CLASS_COUNT).network
    options = {"augment": augment_images} if augmented else {}
    return create_classification_problem(network, *load_examples(source, CIFAR), epoch_count=40, **options)


def create_convnet(source: Source, augmented: bool) -> Problem:
    network = nn.Sequential(
        create_convolution_block(3, 16, stride=2),
        create_convolution_block(16, 32),
        nn.MaxPool2d(2),
        create_convolution_block(32, 64),
        nn.MaxPool2d(2),
        create_convolution_block(64, 96),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(96, CLASS_COUNT),
    ).to(memory_format=torch.channels_last)
    options = {"augment": augment_images} if augmented else {}
    return create_classification_problem(
        network, *load_examples(source, CIFAR), epoch_count=25, lr=1e-2, **options
    )


def create_pretrained(source: Source) -> Problem:
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=IS_PRETRAINED, num_classes=CLASS_COUNT)
    network = nn.Sequential(nn.Upsample(48, mode="bilinear"), backbone)
    train, (images, labels) = load_examples(source, CIFAR, train_size=384)
    return create_classification_problem(
        network, train, (images[:2000], labels[:2000]), epoch_count=8, lr=1e-3, batch_size=32
    )


def create_noisy_labels(source: Source) -> Problem:
    """Three in ten training labels are replaced by a random class."""
    (images, labels), scored = load_examples(source, FASHION)
    generator = torch.Generator().manual_seed(0)
    is_replaced = torch.rand(len(labels), generator=generator) < 0.3
    labels = torch.where(is_replaced, torch.randint(CLASS_COUNT, labels.shape, generator=generator), labels)
    return create_classification_problem(
        create_mlp(784, CLASS_COUNT), (images, labels), scored, epoch_count=40
    )


def create_few_images(source: Source) -> Problem:
    """An MLP on 256 images, at a constant learning rate."""
    examples = load_examples(source, FASHION, train_size=256)
    problem = create_classification_problem(
        create_mlp(784, CLASS_COUNT, width=128), *examples, epoch_count=25, lr=2e-3, batch_size=64
    )
    problem.module.has_schedule = False
    return problem


def select_shirts(images: Tensor, labels: Tensor, shirt_count: int, other_count: int) -> Examples:
    shirts = images[labels == SHIRT_CLASS][:shirt_count]
    others = images[torch.isin(labels, SHIRT_LIKE_CLASSES)][:other_count]
    is_shirt = torch.arange(len(shirts) + len(others)) < len(shirts)
    return torch.cat([shirts, others]), is_shirt.long()


def create_class_weights(source: Source) -> Problem:
    """Shirts against four similar classes at 1:14, with a loss that weighs both sides equally."""
    train, scored = load_examples(source, FASHION, train_size=12_000)
    scored_images, scored_labels = select_shirts(*scored, shirt_count=1000, other_count=4000)
    network = create_mlp(784, 2)
    class_weights = torch.tensor([1.0, 14.0])

    def compute_loss(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(network(images), labels, weight=class_weights)

    def compute_balanced_accuracy() -> float:
        predictions = compute_outputs(network, scored_images).argmax(1)
        return 100 * balanced_accuracy_score(scored_labels, predictions)

    loader = create_loader(*select_shirts(*train, shirt_count=200, other_count=2800), batch_size=64)
    return Problem(Task(network, compute_loss, lr=1e-3), loader, 25, compute_balanced_accuracy)


def join_pairs(images: Tensor, labels: Tensor) -> Examples:
    """Return images of two items side by side, and the `(n, 2)` classes of the items."""
    pair_count = len(images) // 2
    left, right = images[: 2 * pair_count].chunk(2)
    return torch.cat([left, right], dim=3), labels[: 2 * pair_count].view(2, pair_count).T


def create_multi_label(source: Source) -> Problem:
    train, scored = (join_pairs(*examples) for examples in load_examples(source, FASHION))
    train_targets, scored_targets = (F.one_hot(labels).amax(1).float() for _, labels in (train, scored))
    network = create_mlp(2 * 784, CLASS_COUNT)

    def compute_loss(network: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(network(images), targets)

    def compute_mean_average_precision() -> float:
        return 100 * average_precision_score(scored_targets, compute_outputs(network, scored[0]))

    loader = create_loader(train[0], train_targets, batch_size=64)
    return Problem(Task(network, compute_loss, lr=3e-3), loader, 40, compute_mean_average_precision)


def create_masks(images: Tensor, labels: Tensor) -> Tensor:
    """Label each pixel of a pair with the class of its item, and the background with `CLASS_COUNT`."""
    item_classes = labels.repeat_interleave(images.shape[3] // 2, dim=1).unsqueeze(1)
    return torch.where(images[:, 0] > -0.9, item_classes, CLASS_COUNT)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = create_convolution_block(1, 8)
        self.context = nn.Sequential(
            create_convolution_block(8, 16, stride=2),
            create_convolution_block(16, 32, stride=2),
            create_convolution_block(32, 48, stride=2),
            create_convolution_block(48, 48),
            nn.Conv2d(48, 16, 1),
        )
        self.head = nn.Conv2d(8 + 16, CLASS_COUNT + 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        details = self.stem(images)
        context = F.interpolate(self.context(details), details.shape[2:], mode="bilinear")
        return self.head(torch.cat([details, context], dim=1))


def create_segmentation(source: Source) -> Problem:
    train, scored = load_examples(source, FASHION, train_size=1024)
    images, labels = join_pairs(*train)
    scored_images, scored_labels = join_pairs(scored[0][:2000], scored[1][:2000])
    network = UNet().to(memory_format=torch.channels_last)

    def compute_loss(network: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
        return F.cross_entropy(network(images), masks)

    def compute_mean_iou() -> float:
        expected = create_masks(scored_images, scored_labels).flatten()
        predicted = compute_outputs(network, scored_images).argmax(1).flatten()
        return 100 * jaccard_score(expected, predicted, average="macro")

    loader = create_loader(images, create_masks(images, labels), batch_size=32)
    return Problem(Task(network, compute_loss, lr=1e-2), loader, 25, compute_mean_iou)


def compute_contrastive_loss(network: nn.Module, images: Tensor) -> Tensor:
    """InfoNCE between two augmented views, at temperature 0.2."""
    first, second = (F.normalize(network(augment_images(images))) for _ in range(2))
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(images)))


def create_contrastive(source: Source) -> Problem:
    (images, labels), (scored_images, scored_labels) = load_examples(source, FASHION)
    network = create_mlp(784, 64)

    def compute_neighbour_accuracy() -> float:
        classifier = KNeighborsClassifier(20, metric="cosine").fit(compute_outputs(network, images), labels)
        return 100 * classifier.score(compute_outputs(network, scored_images), scored_labels)

    loader = create_loader(images, batch_size=128)
    return Problem(Task(network, compute_contrastive_loss, lr=1e-3), loader, 25, compute_neighbour_accuracy)

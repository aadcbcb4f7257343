"""What an ED step costs beyond its network passes: the callback beside a module that makes the same passes.

python -m benchmarks.overhead
"""

from statistics import median

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from benchmarks.common import measure_step_durations, print_table
from nflkit import Classifier, EDRegularizer
from nflkit.config.recipe import Recipe

SMALL_VIT_ARGUMENTS = Recipe.read("ed_vit").resolve_stages()["plain"]["model"]["init_args"]
NETWORKS = {
    "MLP, 784-256-10": (
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)),
        (128, 1, 28, 28),
    ),
    "small ViT": (lambda: Classifier(**SMALL_VIT_ARGUMENTS, num_classes=10), (128, 3, 32, 32)),
    "ResNet-18": (lambda: Classifier("resnet18", 10), (128, 3, 32, 32)),
    "ViT-Tiny/16 at 224": (lambda: Classifier("vit_tiny_patch16_224", 10), (8, 3, 224, 224)),
}
ROUND_COUNT = 3


class ExtraPassModule(LightningModule):
    """Passes `extra_fraction` of the batch through the network again, and adds a trivial loss."""

    def __init__(self, network: nn.Module, extra_fraction: float = 0) -> None:
        super().__init__()
        self.network = network
        self.extra_fraction = extra_fraction

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        if self.extra_fraction:
            loss = loss + 1e-3 * self.network(batch[0][: round(self.extra_fraction * len(batch[0]))]).mean()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


def measure_network(name: str) -> list[str]:
    create_network, shape = NETWORKS[name]
    network = create_network()
    regularizer = EDRegularizer(0.8, start=0)
    extra_fraction = regularizer.degree_penalty.num_paths * (regularizer.degree_penalty.num_nodes - 2)
    durations: list[list[float]] = [[], [], []]
    for _ in range(ROUND_COUNT):
        durations[0] += measure_step_durations(ExtraPassModule(network), shape, [])
        durations[1] += measure_step_durations(ExtraPassModule(network, extra_fraction), shape, [])
        durations[2] += measure_step_durations(ExtraPassModule(network), shape, [regularizer])
    baseline_ms, extra_passes_ms, regularized_ms = (1000 * median(samples) for samples in durations)
    unregularized_fraction = EDRegularizer().start
    return [
        name,
        f"{baseline_ms:.1f}",
        f"{extra_passes_ms:.1f}",
        f"{regularized_ms:.1f}",
        f"{(regularized_ms - extra_passes_ms) / regularized_ms:.1%}",
        f"{unregularized_fraction + (1 - unregularized_fraction) * regularized_ms / baseline_ms:.2f}×",
    ]


def main() -> None:
    header = [
        "Network",
        "Plain step, ms",
        "With the passes alone",
        "With ED",
        "Beyond the passes",
        "Whole training",
    ]
    print_table(header, [measure_network(name) for name in NETWORKS])


if __name__ == "__main__":
    main()

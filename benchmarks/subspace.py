"""A subspace step beside the plain step of the same network, and the time to code a long message.

python -m benchmarks.subspace
"""

import timeit
from functools import partial
from statistics import median

import torch

from benchmarks.common import measure_step_durations, print_table
from nflkit import Classifier, SubspaceCompression
from nflkit.compression.codec import SubspaceMessage, read_message
from nflkit.compression.quantization import create_uniform_levels, quantize_coordinates
from nflkit.compression.subspace.projectors import create_projector

NETWORKS = {"mlp": (512, 1, 28, 28), "convnet": (128, 1, 28, 28), "resnet18": (128, 3, 32, 32)}
DIM = 2000
ROUND_COUNT = 3
SYMBOL_COUNT = 100_000
SETTINGS = [("kronecker", 0.0), ("kronecker", 1.0), ("kronecker_film", 0.0)]


def measure_network(name: str) -> list[str]:
    shape = NETWORKS[name]
    model = Classifier(name, 10, shape[1:], lr=1e-4)
    durations: list[list[float]] = [[] for _ in range(1 + len(SETTINGS))]
    for _ in range(ROUND_COUNT):
        durations[0] += measure_step_durations(model, shape, [])
        for samples, (projector, fraction) in zip(durations[1:], SETTINGS, strict=True):
            samples += measure_step_durations(
                model, shape, [SubspaceCompression(DIM, projector, quantized_share=fraction)]
            )
    baseline_seconds, *subspace_seconds = map(median, durations)
    shapes = [parameter.shape for parameter in model.parameters()]
    projector_bytes = sum(buffer.nbytes for buffer in create_projector("kronecker", shapes, DIM, 0).buffers())
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    ratios = [f"{seconds / baseline_seconds:.2f}×" for seconds in subspace_seconds]
    return [
        name,
        f"{1000 * baseline_seconds:.1f}",
        *ratios,
        f"{projector_bytes / 1e6:.1f} of {weight_bytes / 1e6:.1f}",
    ]


def measure_coding() -> list[str]:
    message = SubspaceMessage(
        "kronecker",
        0,
        quantize_coordinates(torch.randn(SYMBOL_COUNT), create_uniform_levels(7, 0.65), uniform=True),
    )
    functions = message.to_bytes, partial(read_message, message.to_bytes(), {})
    return [
        f"{SYMBOL_COUNT:,}",
        *(f"{1000 * median(timeit.repeat(function, number=1, repeat=9)):.1f}" for function in functions),
    ]


def main() -> None:
    header = [
        "Network",
        "Plain step, ms",
        "Kronecker",
        "while rounding",
        "with FiLM",
        "Projector, of weights, MB",
    ]
    print_table(header, [measure_network(name) for name in NETWORKS])
    print_table(["Symbols", "Encode, ms", "Decode and check, ms"], [measure_coding()])


if __name__ == "__main__":
    main()

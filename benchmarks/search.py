"""The sparse search and the counting of errors on the bundled images, on the CPU and on any GPU."""

import time
from dataclasses import replace

import torch
from torch import nn

import nflkit
from benchmarks.common import print_table
from nflkit.certification.bound_config import BoundConfig
from nflkit.certification.evaluation import call_module, count_errors, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import Objective
from nflkit.compression.sparse.search import SparseSearch
from nflkit.data.image.augmentation import convert_to_float
from nflkit.models.scattering import Scattering

HEADER = ["Device", "Images", "Rounds", "Search, s", "Counting, s", "Errors", "Bound"]
WARM_UP_IMAGE_COUNT = 256


def measure_device(
    device: torch.device, data: EvaluationSet, class_count: int, round_limit: int
) -> list[str]:
    """Both timed parts end with a transfer to the host. Counting includes the scattering transform."""
    bound_config = BoundConfig("untrained")
    scattering = Scattering()
    feature_count = scattering(convert_to_float(data.dataset[0][0][None])).shape[1]
    head = nn.Linear(feature_count, class_count)
    classifier = nn.Sequential(scattering, head).to(device).eval()
    data = replace(
        data, prepare=lambda batch: (convert_to_float(batch[0].to(device, non_blocking=True)), batch[1])
    )
    with use_float32_inference(classifier):
        batches = [(scattering(images), labels) for images, labels in data.iterate_batches(device)]
    features, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    features = features.T.contiguous()

    start_time = time.perf_counter()
    with use_float32_inference(classifier):
        objective = Objective(features, labels, HeadShape.from_tensors(head.state_dict()))
        search = SparseSearch(
            objective, lambda error, bits: bound_config.estimate_bound(error, len(data), bits), 1000
        )
        round_count = len(list(search.run_rounds(round_limit)))
        message = search.select_best_message()
    search_seconds = time.perf_counter() - start_time

    head.load_state_dict(message.decode_weights(head.state_dict()))
    start_time = time.perf_counter()
    counts = count_errors(classifier, call_module, data)
    counting_seconds = time.perf_counter() - start_time

    bound = bound_config.estimate_bound(counts.error_rate, len(data), 8 * len(message.to_bytes()))
    return [
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        f"{len(data):,}",
        str(round_count),
        f"{search_seconds:.2f}",
        f"{counting_seconds:.2f}",
        f"{counts.error_count:,}",
        f"{bound:.2%}",
    ]


def measure_rows(image_count: int = 6000, round_limit: int = 30) -> list[list[str]]:
    images = nflkit.ImageData("sample", 256, val_fraction=0, train_size=image_count)
    data = EvaluationSet.from_data(images.certification_loaders()[0])
    warm_up_data = data.select(torch.arange(min(WARM_UP_IMAGE_COUNT, len(data))))
    rows = []
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        measure_device(device, warm_up_data, images.num_classes, round_limit=1)
        rows.append(measure_device(device, data, images.num_classes, round_limit))
    return rows


def main(image_count: int = 6000, round_limit: int = 30) -> None:
    print_table(HEADER, measure_rows(image_count, round_limit))


if __name__ == "__main__":
    main()

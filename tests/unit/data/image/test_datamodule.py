import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image

from nflkit import ImageData, InputError
from nflkit.data.base import DeviceDataset


def test_bundled_sample_has_balanced_splits():
    data = ImageData()
    assert (data.input_shape, data.classes[9]) == ((1, 28, 28), "Ankle boot")
    counts = {name: dataset.labels.bincount().tolist() for name, dataset in data.datasets.items()}
    assert counts == {"train": [540] * 10, "val": [60] * 10, "test": [200] * 10}


def test_fingerprint_ignores_stray_files_and_layout_variations(image_directory):
    expected_fingerprint = ImageData(image_directory).fingerprint
    (image_directory / "train/red/3.png").rename(image_directory / "train/red/3.PNG")
    Image.open(image_directory / "train/blue/1.png").convert("RGBA").save(
        image_directory / "train/blue/1.png"
    )
    for stray_file in [
        "README.txt",
        "train/.DS_Store",
        "train/red/Thumbs.db",
        "train/red/._3.png",
        "__MACOSX/train/x.png",
    ]:
        (image_directory / stray_file).parent.mkdir(parents=True, exist_ok=True)
        (image_directory / stray_file).write_text("not an image")
    shutil.copytree(image_directory / "train/red", image_directory / "train/.ipynb_checkpoints")
    (image_directory / "train/empty").mkdir()
    (image_directory / "train/red/loop").symlink_to(".")
    (image_directory / "Seg_Train").mkdir()
    (image_directory / "train").rename(image_directory / "Seg_Train/Seg_Train")
    assert ImageData(image_directory).fingerprint == expected_fingerprint


def test_mixed_image_sizes_are_resized_to_typical_short_side(workspace):
    for index, size in enumerate([(20, 30), (40, 20), (20, 20), (500, 300), (9, 9)] * 2):
        (directory := workspace / "mixed" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB" if index else "L", size).save(directory / f"{index}.JPEG")
    assert ImageData("mixed").datasets["train"].images.shape[1:] == (3, 20, 20)
    assert ImageData("mixed", max_size=16).input_shape == (3, 16, 16)


@pytest.mark.parametrize("memory_gb", [1, 0])
@pytest.mark.parametrize("kept_byte_count", [0, 20, 100])
def test_corrupt_image_error_names_file(image_directory, kept_byte_count, memory_gb):
    path = image_directory / "test/green/2.png"
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    with pytest.raises(InputError, match=r"green/2\.png is not a readable image"):
        list(ImageData(image_directory, memory_gb=memory_gb, num_workers=0).test_dataloader())


def test_single_class_is_rejected(image_directory):
    with pytest.raises(InputError, match="two classes or more"):
        ImageData(image_directory / "train/red").prepare_data()


def test_streamed_batches_match_in_memory_batches(image_directory):
    in_memory = ImageData(image_directory)
    streamed = ImageData(image_directory, memory_gb=0, num_workers=1)
    assert isinstance(streamed.datasets["test"].images, list)
    assert in_memory.datasets["test"].images.dtype == torch.uint8
    torch.testing.assert_close(list(streamed.test_dataloader()), list(in_memory.test_dataloader()))


@pytest.mark.parametrize(
    ("directory", "expected_sizes"),
    [("", {"train": 54, "val": 6, "test": 15}), ("train", {"train": 43, "val": 5, "test": 12})],
)
def test_held_out_splits_are_independent_of_global_seed(image_directory, directory, expected_sizes):
    files = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        files.append(
            {
                name: split.images
                for name, split in ImageData(image_directory / directory, memory_gb=0).datasets.items()
            }
        )
    assert files[0] == files[1]
    assert {name: len(split) for name, split in files[0].items()} == expected_sizes
    assert len({path for split in files[0].values() for path in split}) == sum(expected_sizes.values())


def test_val_directory_is_test_split_if_test_is_missing(image_directory):
    (image_directory / "test").rename(image_directory / "val")
    test = ImageData(image_directory, memory_gb=0).datasets["test"]
    assert [path.parts[-3] for path in test.images] == ["val"] * 15


@pytest.mark.parametrize("training", [True, False])
def test_only_training_batches_are_augmented(image_directory, training):
    data = ImageData(image_directory, augment=["crop", "flip"])
    batch = next(iter(data.test_dataloader()))
    data.trainer = SimpleNamespace(training=training)
    assert torch.equal(data.on_after_batch_transfer(batch, 0)[0], batch[0] / 255) != training


def test_resized_crop_is_random_for_training(image_directory):
    split_datasets = ImageData(image_directory, augment=["resized_crop"]).datasets
    torch.manual_seed(0)
    assert not torch.equal(split_datasets["train"][0][0], split_datasets["train"][0][0])


def test_resized_crop_is_deterministic_for_evaluation(image_directory):
    split_datasets = ImageData(image_directory, augment=["resized_crop"]).datasets
    assert torch.equal(split_datasets["test"][0][0], split_datasets["test"][0][0])


def test_training_loader_drops_batch_of_one(image_directory):
    assert [len(labels) for _, labels in ImageData(image_directory, batch_size=53).train_dataloader()] == [53]
    assert [len(labels) for _, labels in ImageData(image_directory, batch_size=52).train_dataloader()] == [
        52,
        2,
    ]


class CustomLoaderData(ImageData):
    def train_dataloader(self):
        return super().train_dataloader()


class HostHookModule(LightningModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch


@pytest.mark.parametrize(
    ("data_class", "module_class", "is_on_device"),
    [
        (ImageData, LightningModule, True),
        (CustomLoaderData, LightningModule, False),
        (ImageData, HostHookModule, False),
    ],
)
def test_images_move_to_cuda_unless_user_code_expects_host_batches(
    image_directory, monkeypatch, data_class, module_class, is_on_device
):
    class RecordingDataset(DeviceDataset):
        def __init__(self, inputs, labels, device):
            super().__init__(inputs, labels, torch.device("cpu"))

    monkeypatch.setattr("nflkit.data.image.datamodule.DeviceDataset", RecordingDataset)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(total_memory=2**30))
    data = data_class(image_directory)
    data.trainer = Mock(world_size=1, lightning_module=module_class())
    data.trainer.state.status = "running"
    data.trainer.strategy.root_device = torch.device("cuda")
    assert isinstance(data.train_dataloader().dataset, DeviceDataset) == is_on_device


@pytest.mark.parametrize(
    ("name", "value"), [("num_workers", -1), ("memory_gb", -0.5), ("memory_gb", float("nan"))]
)
def test_invalid_resource_limit_is_rejected(name, value):
    with pytest.raises(InputError, match=f"{name}.*at least 0.*got {value}"):
        ImageData(**{name: value})

"""Base classes of the DataModules, and data loaders for datasets that fetch whole batches.

A `BatchedDataset` indexes its tensors once per batch, through PyTorch's `__getitems__`, instead of fetching
and collating one example at a time.

The splits are "train", "val", "test" and "fold". The fold is the part of the training data that
cross-validation holds out. A certificate is a bound on the error rate that is computed from the errors on the
training examples.
"""

import math
from collections.abc import Mapping, Sized
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nflkit.data.splits import NO_FOLDS
from nflkit.protocols import DatasetInfo
from nflkit.utils.validation import format_list, require


class BatchedDataset(Dataset):
    """A dataset that fetches a whole batch per call, as `(inputs, labels)`."""

    def __getitems__(self, indices: list[int]) -> tuple[Any, Tensor]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        inputs, labels = self.__getitems__([index])
        return inputs[0], labels[0]

    def create_loader(self, batch_size: int, **options: Any) -> DataLoader:
        # `__getitems__` has already collated the batch, so `tuple` returns it unchanged.
        return DataLoader(self, batch_size=batch_size, collate_fn=tuple, **options)


class DeviceDataset(BatchedDataset):
    """Keeps `inputs` and `labels` on a CUDA device, and fetches batches without synchronizing."""

    def __init__(self, inputs: Tensor, labels: Tensor, device: torch.device) -> None:
        self.inputs = inputs.to(device)
        self.labels = labels.to(device)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        device_indices = torch.tensor(indices, pin_memory=True).to(self.labels.device, non_blocking=True)
        return self.inputs[device_indices], self.labels[device_indices]


class BatchedDataModule(LightningDataModule):
    """Base DataModule. A subclass provides `classes`, and `datasets` with a `BatchedDataset` per split.

    `train_dataloader` and `val_dataloader` get their dataset from `_get_trainer_dataset`, and every loader is
    then built by `_create_loader`. A subclass overrides those two to move the data or to add workers.

    Attributes:
        folds: The fold to hold out. By default there is none.
    """

    folds = NO_FOLDS

    def __init__(self, batch_size: int, val_fraction: float, test_fraction: float) -> None:
        super().__init__()
        require(batch_size > 0, "batch_size", f"must be at least 1, got {batch_size}.")
        require(0 <= val_fraction < 1, "val_fraction", f"must be in [0, 1), got {val_fraction}.")
        require(0 <= test_fraction < 1, "test_fraction", f"must be in [0, 1), got {test_fraction}.")
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction

    @property
    def classes(self) -> list[str]:
        raise NotImplementedError

    @property
    def datasets(self) -> Mapping[str, Any]:
        raise NotImplementedError

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def get_dataset_info(self) -> DatasetInfo:
        return DatasetInfo(batch_size=self.batch_size)

    def _format_summary(self, splits: Mapping[str, Sized], input_description: str) -> str:
        """Return one line with the size of each split, `input_description` and the first class names."""
        split_sizes = ", ".join(
            f"{len(splits[name]):,} {name}" for name in ("train", "val", "fold", "test") if name in splits
        )
        summary = f"Data: {split_sizes}; {input_description}"
        class_names = format_list(self.classes, max_items=3)
        if class_names:
            summary += f"; {self.num_classes} classes ({class_names})"
        return summary

    def _get_trainer_dataset(self, split: str) -> Any:
        """Return the data set that the Trainer iterates over for `split`."""
        return self.datasets[split]

    def train_dataloader(self) -> DataLoader:
        dataset = self._get_trainer_dataset("train")
        # BatchNorm cannot train on a batch of size 1. Shuffling changes the dropped example each epoch.
        examples_per_process = math.ceil(len(dataset) / self._world_size)
        has_singleton_last_batch = examples_per_process % self.batch_size == 1
        return self._create_loader(dataset, shuffle=True, drop_last=has_singleton_last_batch)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if "val" not in self.datasets:
            return []
        return self._create_evaluation_loader(self._get_trainer_dataset("val"))

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        if "test" not in self.datasets:
            return []
        return self._create_evaluation_loader(self.datasets["test"])

    def fold_dataloader(self) -> DataLoader | None:
        return self._create_loader(self.datasets["fold"]) if self.folds.count else None

    def _create_certification_loaders(
        self, certification_dataset: Any
    ) -> tuple[DataLoader, DataLoader | None]:
        """Return unshuffled loaders of `certification_dataset` and of the test split, if there is one."""
        require(
            not self.folds.count,
            "data.init_args.folds",
            f"must be None for a certificate, which evaluates all training examples, got {self.folds.count}.",
        )
        test_dataset = self.datasets.get("test")
        test_loader = None if test_dataset is None else self._create_loader(test_dataset)
        return self._create_loader(certification_dataset), test_loader

    @property
    def _world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _create_evaluation_loader(self, dataset: Any) -> DataLoader:
        """Give each process a disjoint shard of `dataset`, or all of it if it is too small to shard."""
        is_sharded = 1 < self._world_size <= len(dataset)
        # `DistributedSampler` would pad the shards with duplicates, which bias the metrics.
        sampler = UnrepeatedDistributedSampler(dataset, shuffle=False) if is_sharded else None
        return self._create_loader(dataset, sampler=sampler)

    def _create_loader(self, dataset: Any, **options: Any) -> DataLoader:
        pin_memory = torch.cuda.is_available() and not isinstance(dataset, DeviceDataset)
        return dataset.create_loader(self.batch_size, pin_memory=pin_memory, **options)

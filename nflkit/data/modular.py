"""The modular division task, on which small networks exhibit grokking (Power et al. 2022).

Grokking is generalization that begins long after the training set has been memorized. The examples are all
pairs `(a, b)` with `b ≠ 0`, labeled with the `q` for which `q · b ≡ a (mod prime)`. They are generated from
`q` and `b`, which needs no modular inverse.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from nflkit.data.base import BatchedDataModule, BatchedDataset
from nflkit.protocols import DatasetInfo
from nflkit.utils.validation import require

MAX_PRIME = 2000


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


class _DivisionDataset(BatchedDataset):
    """`rows` has shape `(n, 3)`, with the columns dividend, divisor and quotient."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        return rows[:, :2], rows[:, 2]


class ModularDivision(BatchedDataModule):
    """DataModule for division modulo a prime.

    The inputs are integer pairs `(a, b)` of shape `(n, 2)`, and the label is `a / b` modulo `prime`.

    Args:
        prime: Modulus, a prime from 3 to 2,000.
        train_fraction: Fraction of the `prime * (prime - 1)` pairs to train on, in (0, 1). At least 2 pairs
            must be selected and at least 2 must remain. The remainder is split evenly into the validation and
            test sets.
        batch_size: Number of examples per batch on each device, at least 1.

    Raises:
        SettingError: If an argument is out of range.

    Examples:
        >>> from nflkit import ModularDivision
        >>> data = ModularDivision(prime=7, train_fraction=0.5)
        >>> pairs, quotients = next(iter(data.train_dataloader()))
        >>> pairs.shape
        torch.Size([21, 2])
        >>> bool((quotients * pairs[:, 1] % 7 == pairs[:, 0]).all())
        True
    """

    input_shape = (2,)

    def __init__(self, prime: int = 97, train_fraction: float = 0.3, batch_size: int = 512) -> None:
        super().__init__(batch_size, val_fraction=0, test_fraction=0)
        is_valid_prime = 3 <= prime <= MAX_PRIME and _is_prime(prime)
        require(is_valid_prime, "prime", f"must be a prime from 3 to {MAX_PRIME:,}, got {prime}.")
        example_count = prime * (prime - 1)
        self.prime = prime
        self.train_size = round(train_fraction * example_count)
        require(
            2 <= self.train_size <= example_count - 2,
            "train_fraction",
            f"must select from 2 to {example_count - 2:,} of the {example_count:,} pairs, "
            f"got {train_fraction}, which selects {self.train_size:,}.",
        )

    @property
    def classes(self) -> list[str]:
        return list(map(str, range(self.prime)))

    @cached_property
    def datasets(self) -> dict[str, _DivisionDataset]:
        quotients, divisors = torch.cartesian_prod(torch.arange(self.prime), torch.arange(1, self.prime)).T
        dividends = quotients * divisors % self.prime
        table = torch.stack([dividends, divisors, quotients], dim=1)
        generator = torch.Generator().manual_seed(0)
        table = table[torch.randperm(len(table), generator=generator)]
        val, test = table[self.train_size :].chunk(2)
        return {
            "train": _DivisionDataset(table[: self.train_size]),
            "val": _DivisionDataset(val),
            "test": _DivisionDataset(test),
        }

    @property
    def summary(self) -> str:
        return self._format_summary(self.datasets, f"a / b mod {self.prime}")

    def get_dataset_info(self) -> DatasetInfo:
        return DatasetInfo(batch_size=self.batch_size, input_dtype=torch.long)

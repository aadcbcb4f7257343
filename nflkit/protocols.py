"""The contracts between nflkit and the models and DataModules that it is given.

Every protocol is optional and structural: a class implements one by defining its members.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypedDict, cast, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader
from typing_extensions import get_protocol_members


class _DelegationAwareMeta(type(Protocol)):  # type: ignore[misc]
    """Makes `isinstance` also find the members that an object delegates through `__getattr__`."""

    def __instancecheck__(cls, instance: object) -> bool:
        if super().__instancecheck__(instance):
            return True
        return all(getattr(instance, name, None) is not None for name in get_protocol_members(cls))


@dataclass(frozen=True)
class SplitProvenance:
    """The source of a training split and the arguments that selected it, for detecting data leakage.

    Attributes:
        source: SHA-256 digest of the labels of the data before splitting.
        test_fraction: Fraction that was removed for testing. It is 0 if there is a separate test set.
        train_size: Maximum number of training examples, or None for all of them.
        train_part: Slice `(start, stop)` of the shuffled training examples, as fractions.
        fold: `(index, count)` of the fold that is held out for model selection, or None.
        val_fraction: Fraction held out for validation, or None if there is a separate validation set.
        is_balanced: Whether the classes were undersampled, or None if the DataModule has no such option.
        inherited: The training splits of a model's initial weights and their ancestors, oldest first.
        ordering: Description of any further setting that assigns examples to splits, or None.
    """

    source: str
    test_fraction: float = 0.0
    train_size: int | None = None
    train_part: tuple[float, float] = (0.0, 1.0)
    fold: tuple[int, int] | None = None
    val_fraction: float | None = None
    is_balanced: bool | None = None
    inherited: tuple["SplitProvenance", ...] = ()
    ordering: str | None = None

    def inherit_from(self, parent: "SplitProvenance") -> Self:
        """Return a copy for a model whose initial weights were trained on `parent`."""
        return replace(self, inherited=(*parent.inherited, replace(parent, inherited=())))

    def may_overlap_training(self, other: "SplitProvenance") -> bool:
        """Return whether this split and `other` may share training examples."""
        has_same_order = (self.test_fraction, self.train_size) == (other.test_fraction, other.train_size)
        has_same_order = has_same_order and self.ordering == other.ordering
        first_part, second_part = sorted([self.train_part, other.train_part])
        is_disjoint = has_same_order and first_part[1] <= second_part[0]
        return self.source == other.source and not is_disjoint

    def may_overlap_fold(self, other: "SplitProvenance") -> bool:
        """Return whether this split's training examples may include the fold that `other` holds out."""
        return (
            other.fold is not None
            and self.source == other.source
            and self._describe_pool() != other._describe_pool()
        )

    def may_overlap_validation(self, other: "SplitProvenance") -> bool:
        """Return whether this split's training examples may include the validation set of `other`."""
        return self.source == other.source and self._describe_validation() != other._describe_validation()

    def _describe_pool(self) -> dict[str, Any]:
        """Return the arguments that select the examples that are divided into training and validation."""
        pool: dict[str, Any] = {
            "test_fraction": self.test_fraction,
            "train_size": self.train_size,
            "train_part": list(self.train_part),
        }
        if self.ordering is not None:
            pool["ordering"] = self.ordering
        return pool if self.fold is None else pool | {"fold": [*self.fold, pool]}

    def _describe_validation(self) -> list[Any] | None:
        if self.val_fraction is None:
            return None
        balance = {} if self.is_balanced is None else {"balance": self.is_balanced}
        return [self.val_fraction, self._describe_pool() | balance]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that a model file stores."""
        record = {"source": self.source, **self._describe_pool(), "held_out": self._describe_validation()}
        if self.inherited:
            record["inherited"] = [split.to_dict() for split in self.inherited]
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse the output of `to_dict`."""
        held_out: Any = record["held_out"] or (None, {})
        val_fraction, validation_pool = held_out
        start, stop = record["train_part"]
        fold = record.get("fold")
        return cls(
            source=record["source"],
            test_fraction=record["test_fraction"],
            train_size=record["train_size"],
            train_part=(start, stop),
            fold=(fold[0], fold[1]) if fold else None,
            val_fraction=val_fraction,
            is_balanced=validation_pool.get("balance"),
            inherited=tuple(map(cls.from_dict, record.get("inherited", []))),
            ordering=record.get("ordering"),
        )


class DecodedImageFormat(Protocol, metaclass=_DelegationAwareMeta):
    """The shape `(channels, height, width)` of decoded images, and the resize mode that produced it."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    @property
    def resize(self) -> str: ...


@dataclass(frozen=True)
class DatasetInfo:
    """What a DataModule declares about its data, beyond `ModelArguments`.

    Attributes:
        is_balanced: The classes were subsampled to equal sizes, so a certificate bounds the balanced error.
        is_augmented: The training inputs are randomly augmented, so caching their features is ineffective.
        has_separate_test: The test set is read from a path other than that of the training set.
        batch_size: Number of examples per batch on each device, or None if it is unknown.
        input_dtype: Data type of the inputs.
        metrics: Names of the metrics to pass to a model that has a `metrics` argument, or None.
        provenance: Provenance of the training split, or None if it is unknown.
        selection: Constructor arguments with which `nflkit.verify` reproduces the certified examples.
        image_format: Format of the images, or None for other data.
        table_encoding: JSON form of a table's column encoding, or None for other data.
        text_layout: JSON form of the column layout of a table of texts, or None for other data.
    """

    is_balanced: bool = False
    is_augmented: bool = False
    has_separate_test: bool = False
    batch_size: int | None = None
    input_dtype: torch.dtype = torch.float32
    metrics: Sequence[str] | None = None
    provenance: SplitProvenance | None = None
    selection: dict[str, Any] | None = None
    image_format: DecodedImageFormat | None = None
    table_encoding: dict[str, Any] | None = None
    text_layout: dict[str, Any] | None = None


@runtime_checkable
class DatasetInfoProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule that declares a `DatasetInfo`."""

    def get_dataset_info(self) -> DatasetInfo: ...


def get_dataset_info(datamodule: object) -> DatasetInfo:
    """Return what `datamodule` declares, or the defaults if it declares no `DatasetInfo`."""
    info: object = datamodule.get_dataset_info() if isinstance(datamodule, DatasetInfoProvider) else None
    return info if isinstance(info, DatasetInfo) else DatasetInfo()


RawColumnKind = Literal["number", "date", "category", "identifier"]


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A parsed column of a table, before its encoding as inputs.

    Attributes:
        name: Name of the column.
        kind: Type of its values.
        values: One float64 per row: a number, a date's Unix time, or a hash of a category or an identifier.
            NaN is a missing value.
        is_input: Whether a classifier may use the column.
    """

    name: str
    kind: RawColumnKind
    values: np.ndarray
    is_input: bool = True


@dataclass(frozen=True, eq=False)
class TableRows:
    """Rows of a table. Every array has one element per row.

    Attributes:
        columns: All columns except the target.
        labels: Class indices.
        positions: Index of each row in its file.
        groups: A key that is equal for the rows of one group, also across files, or None without groups.
        times: The time of each row as a number, or None without a time column.
    """

    columns: tuple[RawColumn, ...]
    labels: np.ndarray
    positions: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    def select_rows(self, indices: np.ndarray) -> "TableRows":
        return TableRows(
            columns=tuple(replace(column, values=column.values[indices]) for column in self.columns),
            labels=self.labels[indices],
            positions=self.positions[indices],
            groups=None if self.groups is None else self.groups[indices],
            times=None if self.times is None else self.times[indices],
        )


@runtime_checkable
class TableRowsProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A dataset of a table's rows, which returns them unencoded and in the order of its examples."""

    def get_table_rows(self) -> TableRows: ...


class ModelArguments(TypedDict, total=False):
    """The attributes of a DataModule that a recipe passes to a model with arguments of the same names."""

    num_classes: int
    input_shape: Sequence[int]
    numeric_inputs: int
    classes: Sequence[str]
    spaces: Any


def get_model_arguments(datamodule: object) -> ModelArguments:
    """Return the `ModelArguments` that `datamodule` has. One that `setup` has yet to assign is omitted."""
    names = [name for name in ModelArguments.__annotations__ if hasattr(datamodule, name)]
    return cast(ModelArguments, {name: getattr(datamodule, name) for name in names})


@runtime_checkable
class SpacesProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule of an environment, whose observation and action spaces are known without data files."""

    @property
    def spaces(self) -> Any: ...


@runtime_checkable
class FingerprintProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule with a string that changes with its data, so that a run on other data is not resumed."""

    @property
    def fingerprint(self) -> str: ...


def get_fingerprint(datamodule: object) -> str | None:
    """Return the fingerprint of `datamodule`, or None if it has none before `setup`."""
    if not isinstance(datamodule, FingerprintProvider):
        return None
    return _read_before_setup(datamodule, "fingerprint")


def _read_before_setup(datamodule: object, name: str) -> Any:
    """Return the property `name`, or None with a warning if it reads what `setup` has yet to assign."""
    try:
        return getattr(datamodule, name)
    except AttributeError as error:
        if error.obj is not datamodule and error.obj is not None:
            raise
        message = f"{type(datamodule).__name__}.{name} is ignored, as it fails before setup: {error}."
        warnings.warn(message, stacklevel=1)
        return None


@runtime_checkable
class SummaryProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule with a description that is printed before training."""

    @property
    def summary(self) -> str: ...


def get_summary(datamodule: object) -> str | None:
    """Return the summary of `datamodule`, or None if it has none before `setup`."""
    summary = _read_before_setup(datamodule, "summary") if isinstance(datamodule, SummaryProvider) else None
    return summary if isinstance(summary, str) else None


@runtime_checkable
class CertificationDataProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule with a loader of the unaugmented examples to certify on, and an optional test loader."""

    def certification_loaders(self) -> tuple[DataLoader, DataLoader | None]: ...


@runtime_checkable
class FoldProvider(Protocol, metaclass=_DelegationAwareMeta):
    """A DataModule with a fold for model selection, which training must not use."""

    def fold_dataloader(self) -> DataLoader | None: ...


@runtime_checkable
class SetupChecker(Protocol, metaclass=_DelegationAwareMeta):
    """A model that validates the DataModule and the Trainer before any stage of a recipe trains."""

    def check_setup(self, data: Any, trainer: Any, /) -> None: ...


@runtime_checkable
class StandaloneModel(Protocol, metaclass=_DelegationAwareMeta):
    """A model that overrides constructor arguments, so that loading it needs no download or other file."""

    def standalone_args(self) -> dict[str, Any]: ...


@runtime_checkable
class ExportableModel(Protocol, metaclass=_DelegationAwareMeta):
    """A model that writes further files to the stage's directory, if `exports_with_run` is true."""

    exports_with_run: bool

    def export(self, directory: Path, /) -> None: ...


@runtime_checkable
class DeferredModel(Protocol, metaclass=_DelegationAwareMeta):
    """A model that creates layers in Lightning's `configure_model` hook."""

    def configure_model(self) -> None: ...


@runtime_checkable
class TokenCounter(Protocol, metaclass=_DelegationAwareMeta):
    """A model that returns the token count of each example, by which `TextData` groups its batches."""

    def count_tokens(self, columns: Sequence[Sequence[str]], /) -> list[int]: ...

"""An ensemble with a penalty on its more complex members (Goldblum et al. 2024, section 5.2).

The mixture's logits are `Σ w_i · logits_i`, with non-negative weights `w` that sum to 1. The members stay
frozen, and `w` minimizes the cross-entropy plus `simplicity · Σ i·w_i²`, where `i = 0` is the simplest
member. There are two procedures:

- "paper": `training_step` returns that objective, and `optimizer_step` projects `w` back onto the simplex.
- "held_out": `on_train_batch_start` ends training after one step without a gradient, `validation_step`
  collects the members' logits, and `on_validation_epoch_end` solves for `w`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.utilities.distributed import gather_all_tensors

from nflkit.exceptions import DataError, InputError, SettingError
from nflkit.functional.mixture_weights import (
    compute_mixture_complexity,
    fit_mixing_weights,
    mix_logits,
    project_to_simplex,
)
from nflkit.models.serialization import find_model, load, read_card
from nflkit.protocols import SplitProvenance, get_dataset_info
from nflkit.tasks.classification import ClassificationTask, check_fold_leakage, get_datamodule
from nflkit.tasks.optimization import create_optimizer_and_scheduler
from nflkit.utils.validation import format_list, require, require_choice

Procedure = Literal["held_out", "paper"]
NO_VALIDATION_MESSAGE = (
    "The mixture has no validation data to fit its weights on. Hold some out, or choose procedure='paper'."
)


class LogitMixture(ClassificationTask):
    """A convex combination of the logits of frozen classifiers, which all receive the same images.

    Args:
        members: At least 2 classifiers by name, in order of increasing complexity. Each is a module or the
            directory of a finished stage. None omits a member, so that a recipe can replace an inherited one.
        simplicity: Coefficient λ of the penalty on the more complex members, at least 0.
        procedure: Method that fits the mixing weights. "held_out" solves for them after one pass over the
            validation set. "paper" runs SGD on the training set for the Trainer's number of steps.
        lr: Learning rate of the "paper" procedure, at least 0.
        classes: Class names of the data, which members loaded from a directory must match. A recipe infers
            them from the data.

    Attributes:
        members: The frozen classifiers by name, which always stay in eval mode.
        weights: The mixing weights, of shape `(members,)`. `Trainer.fit` updates them.

    Raises:
        SettingError: If there are fewer than 2 members, an argument is out of range, or a member has an
            invalid submodule name, cannot be loaded or was trained on other classes.
        DataError: During fitting, if `procedure` is "held_out" and there is no validation data.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from nflkit import LogitMixture
        >>> large = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
        >>> mixture = LogitMixture({"small": nn.Linear(8, 3), "large": large})
        >>> mixture.weights.tolist()  # uniform until `Trainer.fit` fits them
        [0.5, 0.5]
        >>> mixture(torch.rand(4, 8)).shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        members: dict[str, nn.Module | Path | None],
        simplicity: float = 0.01,
        procedure: Procedure = "held_out",
        lr: float = 0.1,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__()
        active_members = {name: member for name, member in members.items() if member is not None}
        require(
            len(active_members) > 1, "members", f"expected two or more members, got {list(active_members)}."
        )
        require(simplicity >= 0, "simplicity", f"must be at least 0, got {simplicity}.")
        require(lr >= 0, "lr", f"must be at least 0, got {lr}.")
        require_choice(procedure, get_args(Procedure), "procedure")
        self.simplicity = simplicity
        self.procedure = procedure
        self.lr = lr

        self.members = nn.ModuleDict()
        self._member_specs: dict[str, dict[str, Any]] = {}
        self._member_splits: dict[str, SplitProvenance] = {}  # how each member's training data was split
        self._add_members(active_members, classes)
        self.members.requires_grad_(False).eval()
        member_count = len(self.members)
        self.weights = nn.Parameter(torch.full((member_count,), 1 / member_count))
        self._validation_outputs: list[tuple[Tensor, Tensor]] = []
        self._awaiting_weights = False  # true from `setup` until "held_out" has fitted them

    def _add_members(self, members: dict[str, nn.Module | Path], classes: list[str] | None) -> None:
        """Register each member, and load those that are paths. All must have the same `classes`."""
        for name, member in members.items():
            key = f"members.{name}"
            require(
                "." not in name and not hasattr(self.members, name),
                key,
                f"the name must not contain '.' or be an attribute of nn.ModuleDict, got {name!r}. "
                "Choose another.",
            )
            if isinstance(member, nn.Module):
                self.members[name] = member
                continue
            try:
                card = read_card(find_model(member))
                self.members[name] = load(member)
            except InputError as error:
                raise SettingError(key, str(error)) from error
            classes = classes or card.classes
            require(
                card.classes in (None, classes),
                key,
                f"was trained on other classes: expected {format_list(classes or [], 10)}, "
                f"got {format_list(card.classes or [], 10)}.",
            )
            self._member_specs[name] = card.spec
            if card.provenance is not None:
                self._member_splits[name] = card.provenance

    def standalone_args(self) -> dict[str, Any]:
        return {"members": self._member_specs}

    def check_setup(self, data: LightningDataModule, trainer: Trainer) -> None:
        """Check that no member was trained on the held-out data. A recipe calls this before training."""
        data_split = get_dataset_info(data).provenance
        if data_split is not None:
            for name, split in self._member_splits.items():
                check_fold_leakage([split, *split.inherited], data_split, f"model.init_args.members.{name}")
        if self.procedure != "held_out":
            return
        require(bool(trainer.limit_val_batches), "trainer.limit_val_batches", NO_VALIDATION_MESSAGE)
        require(
            trainer.max_epochs != 0,
            "trainer.max_epochs",
            "must be at least 1 to fit the mixing weights, got 0.",
        )
        if data_split is None:
            return
        require(bool(data.val_dataloader()), "data.init_args.val_fraction", NO_VALIDATION_MESSAGE)
        for name, split in self._member_splits.items():
            require(
                not split.may_overlap_validation(data_split),
                f"model.init_args.members.{name}",
                "split the same data differently, so it may have trained on the mixture's validation set "
                f"(its val_fraction is {split.val_fraction}, the mixture's is {data_split.val_fraction}). "
                "Use the same data arguments in both stages.",
            )

    def train(self, mode: bool = True) -> "LogitMixture":
        super().train(mode)
        self.members.eval()
        return self

    def compute_member_logits(self, images: Tensor) -> Tensor:
        """Return the members' logits, of shape `(n, classes, members)`."""
        return torch.stack([member(images).float() for member in self.members.values()], dim=-1)

    def forward(self, images: Tensor) -> Tensor:
        return mix_logits(self.compute_member_logits(images), self.weights)

    def configure_optimizers(self) -> Any:
        return create_optimizer_and_scheduler(self.trainer, [self.weights], "sgd", self.lr)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.procedure == "held_out":
            self.check_setup(get_datamodule(self.trainer), self.trainer)
            self.trainer.check_val_every_n_epoch = 1
            self._awaiting_weights = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["awaiting_weights"] = self._awaiting_weights

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._awaiting_weights = checkpoint["awaiting_weights"]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.procedure == "held_out":
            # `should_stop` triggers validation immediately, and this procedure needs only that pass.
            self.trainer.should_stop = True

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        if self.procedure == "held_out":
            return 0 * self.weights.sum()  # a loss with zero gradient; the weights are fitted in validation
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log_scores("train", logits, batch[1], loss)
        self._log_weights()
        return loss + self.simplicity * compute_mixture_complexity(self.weights)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.weights.data.copy_(project_to_simplex(self.weights.data))

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        if self._awaiting_weights and not self.trainer.sanity_checking:
            self._validation_outputs.append((self.compute_member_logits(batch[0]), batch[1]))
        else:
            super().validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        if not self._validation_outputs:
            return
        logit_batches, label_batches = zip(*self._validation_outputs, strict=True)
        logits = torch.cat(logit_batches)
        labels = torch.cat(label_batches)
        if self.trainer.world_size > 1:
            logits = torch.cat(gather_all_tensors(logits))
            labels = torch.cat(gather_all_tensors(labels))
        self.weights.data.copy_(fit_mixing_weights(logits.cpu(), labels.cpu(), self.simplicity))
        self._validation_outputs = []
        self._awaiting_weights = False
        self.log_scores("val", mix_logits(logits, self.weights), labels)

    def on_fit_end(self) -> None:
        if self._awaiting_weights:
            raise DataError(NO_VALIDATION_MESSAGE)

    def on_test_epoch_end(self) -> None:
        self._log_weights()

    def _log_weights(self) -> None:
        weights = zip(self.members, self.weights.detach(), strict=True)
        self.log_dict(
            {f"mixture/weight/{name}": weight for name, weight in weights}, sync_dist=not self.training
        )

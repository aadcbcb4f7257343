"""Search for the sparse last layer that minimizes the bound, on the features of the frozen layers.

The head is the last linear layer, and the features are its inputs. A message encodes the positions and the
integer values of its nonzero weights. The features are computed once, and `SparseSearch` then trades the
error on them against the length of the message.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from nflkit.certification.certifier import Certifier
from nflkit.certification.evaluation import get_device, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.head_features import HeadFeatures
from nflkit.certification.losses import check_labels
from nflkit.certification.prior import strip_compile_prefix
from nflkit.compression.sparse.codec import MAX_WEIGHTS, HeadMessage, HeadShape
from nflkit.compression.sparse.objective import Objective
from nflkit.compression.sparse.search import SearchMetrics, SparseSearch
from nflkit.compression.subspace.compressor import check_no_lazy_parameters
from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.utils import portable_rng
from nflkit.utils.validation import require, require_choice

LOGIT_TENSOR_COUNT = 12  # approximate peak number of logit-sized tensors during the search
BYTES_PER_GIB = 2**30
TrackProgress = Callable[[Iterable, int, str], Iterable]  # (items, total, description) -> items


def check_search_arguments(rounds: int, max_weights: int, memory_gb: float) -> None:
    require(rounds >= 0, "rounds", f"must be at least 0, got {rounds}.")
    require(
        0 < max_weights <= MAX_WEIGHTS,
        "max_weights",
        f"must be from 1 to {MAX_WEIGHTS:,}, got {max_weights}.",
    )
    require(memory_gb > 0, "memory_gb", f"must be greater than 0, got {memory_gb}.")


class SparseHeadSearch:
    """Finds a sparse last layer with integer weights that minimizes a `Certifier`'s bound.

    It puts `module` in eval mode, so create it before the `Certifier`. `prior` holds the layer's tensors.

    Args:
        module: A classifier whose logits are the output of an `nn.Linear`.
        rounds: Maximum number of rounds of adding and pruning weights, at least 0.
        max_weights: Maximum number of nonzero weights in the layer, from 1 to 4096.
        layer: Name of the `nn.Linear` that produces the logits. Defaults to the module's last one.
        memory_gb: Memory budget in GiB, greater than 0. If the layer's inputs exceed it, the search uses a
            sample of them.

    Raises:
        InputError: If an argument is out of range, or the layer is missing or shares its weights.

    Examples:
        >>> import torch, nflkit
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        >>> list(nflkit.SparseHeadSearch(model).prior)
        ['2.weight', '2.bias']
    """

    def __init__(
        self,
        module: nn.Module,
        rounds: int = 60,
        max_weights: int = 1000,
        layer: str | None = None,
        memory_gb: float = 2.0,
    ) -> None:
        check_search_arguments(rounds, max_weights, memory_gb)
        check_no_lazy_parameters(module)
        self.rounds = rounds
        self.max_weights = max_weights
        self.memory_gb = memory_gb
        linear_names = [name for name, submodule in module.named_modules() if type(submodule) is nn.Linear]
        if not linear_names:
            raise UnsupportedModelError(
                "The sparse search needs a module that ends in an nn.Linear, "
                f"but {type(module).__name__} has none."
            )
        self.layer = layer or linear_names[-1]
        require_choice(self.layer, linear_names, "layer")
        parameters = dict(module.get_submodule(self.layer).named_parameters(self.layer))
        parameter_ids = set(map(id, parameters.values()))
        references = module.named_parameters(remove_duplicate=False)
        reference_count = sum(id(parameter) in parameter_ids for _, parameter in references)
        require(
            reference_count == len(parameters),
            "layer",
            f"must not be tied, but {self.layer} shares its weights with another layer.",
        )
        self.prior = {name: parameter.detach().cpu().clone() for name, parameter in parameters.items()}
        self._shape = HeadShape.from_tensors(self.prior)
        module.eval()

    def find_message(
        self,
        certifier: Certifier,
        log_round: Callable[[int, SearchMetrics], None] | None = None,
        track_progress: TrackProgress = lambda items, total, description: items,
    ) -> HeadMessage:
        """Run the search on the checked data of `certifier`.

        Args:
            certifier: The certifier of the same module, after `check_leaks`.
            log_round: Function that receives each round's index and the best metrics so far.
            track_progress: Function that wraps an iterable, given its length and a description.

        Returns:
            The message with the lowest bound, for `Certifier.issue_certificate`.

        Raises:
            InputError: If `certifier` is for other parameters or calibrates BatchNorm layers, a label is out
                of range, or a feature is not finite.
        """
        names = list(map(strip_compile_prefix, self.prior))
        prior = certifier.prior
        require(
            prior.encoded_names == names,
            "certifier",
            f"must have encoded_names={names}, got {prior.encoded_names}.",
        )
        require(
            not prior.calibrated_layers,
            "certifier",
            f"must be created with the module in eval mode, but {prior.calibrated_layers} were in "
            "train mode.",
        )
        data = certifier.data.examples
        search_data = self._sample_examples(data)
        classifier = prior.restore_module(certifier.certified_copy)
        cached_data = data if search_data is data else None
        head_features = HeadFeatures(certifier.predict, self.layer, cached_data)
        with use_float32_inference(classifier):
            features, labels = self._collect_features(classifier, head_features, search_data, track_progress)
            search = SparseSearch(
                Objective(features, labels, self._shape),
                bound=lambda error, bits: certifier.config.estimate_bound(error, len(data), bits),
                max_weights=self.max_weights,
            )
            rounds = track_progress(search.run_rounds(self.rounds), self.rounds, "Searching")
            for round_index, metrics in enumerate(rounds):
                if log_round is not None:
                    log_round(round_index, metrics)
            message = search.select_best_message()
        certifier.set_cached_predict(head_features.compute_logits)
        return message

    def _sample_examples(self, data: EvaluationSet) -> EvaluationSet:
        """Return `data` if its features fit in `memory_gb`, and otherwise a sample that does."""
        floats_per_example = self._shape.feature_count + LOGIT_TENSOR_COUNT * self._shape.class_count
        float_count = self.memory_gb * BYTES_PER_GIB / torch.float32.itemsize
        capacity = max(1, int(float_count / floats_per_example))
        if len(data) <= capacity:
            return data
        order = portable_rng.draw_permutation("search", len(data))
        return data.select(order[:capacity].sort().values)

    def _collect_features(
        self,
        classifier: nn.Module,
        head_features: HeadFeatures,
        data: EvaluationSet,
        track_progress: TrackProgress,
    ) -> tuple[Tensor, Tensor]:
        """Return the `(features, examples)` matrix and the labels, on the device that runs the search."""
        device = get_device(classifier)
        search_device = torch.device("cpu") if device.type == "mps" else device
        features = torch.empty(self._shape.feature_count, len(data), device=search_device)
        labels = torch.empty(len(data), dtype=torch.long, device=search_device)
        batch_count = math.ceil(len(data) / data.batch_size)
        rows = slice(0, 0)
        # Each feature is a row, because the search reads it for all examples at once.
        for inputs, batch_labels in track_progress(data.iterate_batches(device), batch_count, "Features"):
            rows = slice(rows.stop, rows.stop + len(batch_labels))
            features[:, rows] = head_features.compute_features(classifier, inputs).T
            labels[rows] = batch_labels
        check_labels(labels.cpu().double(), self._shape.class_count)
        is_finite = features.sum(1).isfinite()
        non_finite_count = int((~is_finite).sum())
        if non_finite_count:
            raise DataError(
                f"The inputs of {self.layer} must be finite, but {non_finite_count:,} features are not."
            )
        return features, labels

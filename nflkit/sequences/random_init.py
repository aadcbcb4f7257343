"""Sampling of each sequence from an independent random initialization, without materializing weights.

A Gaussian matrix maps orthogonal inputs to independent Gaussian outputs. So each input is decomposed into its
projections onto the earlier inputs, whose outputs are known, and an orthogonal remainder, for which one new
vector is sampled. This is exact in distribution, and costs one vector per token instead of one matrix per
sequence.

`GaussianMatrices` implements this for one layer. `_RandomWeightsMode` substitutes it into an unmodified
transformers network, and `RandomInitSampler` generates bit strings with that network. In shapes, `samples` is
the number of sequences in a batch, each with its own weights.
"""

import math
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, resolve_name

from nflkit.exceptions import UnsupportedModelError
from nflkit.sequences.models import LanguageModel, sample_tokens
from nflkit.utils.validation import import_extra

MAX_STATE_BYTES = 2**28  # for one batch of sequences
MAX_BATCH_SIZE = 4096
FLOAT32_BYTES = 4
MAX_SINGLE_PASS_INPUTS = 10  # later inputs are orthogonalized twice, or rounding errors accumulate
MIN_RELATIVE_REMAINDER = 1e-3  # a smaller remainder is mostly rounding error
BIT_TOKEN_COUNT = 2


class UnsupportedArchitectureError(UnsupportedModelError):
    """Raised for an architecture that cannot be sampled without materializing its weights."""


class GaussianMatrices:
    """One matrix of independent `N(0, std²)` entries for each row of the inputs.

    Args:
        example_inputs: Tensor with the `(samples, inputs)` shape, the dtype and the device of the inputs.
        output_count: Number of output features.
        std: Standard deviation of the entries.
        max_call_count: Maximum number of calls.

    Attributes:
        directions: Orthonormal basis of the inputs so far, of shape `(calls, samples, inputs)`.
        basis_outputs: The product of the matrix with each direction, of shape `(calls, samples, outputs)`.
        call_count: Number of filled rows of both. Each call fills one more. Setting it to 0 starts new
            matrices in the same buffers.
    """

    def __init__(self, example_inputs: Tensor, output_count: int, std: float, max_call_count: int) -> None:
        self.directions = example_inputs.new_empty(max_call_count, *example_inputs.shape)
        self.basis_outputs = example_inputs.new_empty(max_call_count, len(example_inputs), output_count)
        self.std = std
        self.call_count = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        """Multiply each row of `(samples, inputs)` by its own matrix, giving `(samples, outputs)`."""
        known_coefficients, remainder = self._decompose_inputs(inputs)
        norm = remainder.norm(dim=1, keepdim=True)
        min_norm = MIN_RELATIVE_REMAINDER * inputs.norm(dim=1, keepdim=True)
        norm = torch.where(norm > min_norm, norm, 0)
        inverse_norm = torch.where(norm > 0, 1 / norm, 0)

        # The remainder is a new direction, so its output is independent of all earlier ones.
        torch.mul(remainder, inverse_norm, out=self.directions[self.call_count])
        self.basis_outputs[self.call_count].normal_(0, self.std)
        self.call_count += 1

        coefficients = torch.cat([known_coefficients, norm[:, None]], dim=2)  # (samples, 1, calls)
        basis_outputs = self.basis_outputs[: self.call_count].transpose(0, 1)  # (samples, calls, outputs)
        return (coefficients @ basis_outputs).squeeze(1)

    def _decompose_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Orthogonalize `inputs` against the earlier directions, by Gram-Schmidt.

        Returns:
            The `(samples, 1, calls)` coefficients of the directions, and the `(samples, inputs)` remainder.
        """
        basis = self.directions[: self.call_count].transpose(0, 1)  # (samples, calls, inputs)
        coefficients = inputs.new_zeros(len(inputs), 1, self.call_count)
        remainder = inputs
        pass_count = 1 if self.call_count < MAX_SINGLE_PASS_INPUTS else 2
        for _ in range(pass_count):
            projections = remainder[:, None] @ basis.mT
            remainder = remainder - (projections @ basis).squeeze(1)
            coefficients = coefficients + projections
        return coefficients, remainder


class _RandomWeightsMode(TorchFunctionMode):
    """Gives each of `sample_count` rows an independent sample of every parameter in `stds`.

    The network must process one token at a time. Each `__enter__` resamples and reuses the existing buffers,
    because allocation can cost as much as sampling.

    Args:
        stds: Standard deviation of each random parameter.
        head_weight: Weight of the output layer.
        token_ids: IDs of the tokens whose logits are computed, of shape `(tokens,)`.
        sample_count: Batch size.
        max_step_count: Maximum number of forward passes per `with` block.

    Attributes:
        matrices: The state of each linear layer, by weight. It is created on the layer's first call.
        sampled_rows: The rows of embeddings, output weights and biases that have been used, by
            `(id(parameter), row index)`. `__enter__` clears these and resets `matrices`.
    """

    def __init__(
        self,
        stds: dict[Tensor, float],
        head_weight: Tensor,
        token_ids: Tensor,
        sample_count: int,
        max_step_count: int,
    ) -> None:
        super().__init__()
        self.stds = stds
        self.head_weight = head_weight
        self.token_ids = token_ids
        self.sample_count = sample_count
        self.max_step_count = max_step_count
        self.matrices: dict[Tensor, GaussianMatrices] = {}
        self.sampled_rows: dict[tuple[int, int], Tensor] = {}

    def __enter__(self) -> Any:
        self.sampled_rows.clear()
        for matrices in self.matrices.values():
            matrices.call_count = 0
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Replace the embeddings and linear layers that use a random parameter.

        Any other use of such a parameter must return metadata, such as its shape, and not a tensor.
        """
        kwargs = kwargs or {}
        if not any(isinstance(value, nn.Parameter) and value in self.stds for value in args):
            return func(*args, **kwargs)
        if func is F.embedding:
            indices, table = args[:2]
            return self._apply_embedding(
                indices.expand(self.sample_count, 1), table, kwargs.get("padding_idx")
            )
        if func is F.linear:
            inputs, weight = args[:2]
            if weight is self.head_weight:
                return self._apply_head(inputs)
            bias = args[2] if len(args) > 2 else None
            return self._apply_linear(inputs, weight, weight.shape[0], bias)
        if func is torch.addmm:  # GPT-2's `Conv1D`, whose weight is transposed
            bias, inputs, weight = args[:3]
            return self._apply_linear(inputs, weight, weight.shape[1], bias)
        output = func(*args, **kwargs)
        if isinstance(output, Tensor):
            raise UnsupportedArchitectureError(
                f"it uses random weights in the unsupported operation {resolve_name(func) or func}"
            )
        return output

    def _get_random_row(self, parameter: Tensor, index: int) -> Tensor:
        """Return `(samples, features)` values of row `index` of `parameter`, sampled on first use."""
        key = (id(parameter), index)
        if key not in self.sampled_rows:
            row = torch.randn(self.sample_count, parameter.shape[-1], device=parameter.device)
            self.sampled_rows[key] = self.stds[parameter] * row
        return self.sampled_rows[key]

    def _apply_embedding(self, indices: Tensor, table: Tensor, padding_index: int | None) -> Tensor:
        """Map `(samples, tokens)` indices to rows of each sample's table: `(samples, tokens, features)`."""
        unique_indices, positions = indices.unique(return_inverse=True)
        rows = []
        for index in unique_indices.tolist():
            row = self._get_random_row(table, index)
            rows.append(torch.zeros_like(row) if index == padding_index else row)
        tables = torch.stack(rows, dim=1)  # (samples, unique indices, features)
        sample_indices = torch.arange(self.sample_count, device=tables.device)
        return tables[sample_indices[:, None], positions]

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """Map `(samples, 1, features)` to `(samples, 1, tokens)` logits. The head may be the embedding."""
        token_ids = self.token_ids.expand(self.sample_count, -1)
        head_rows = self._apply_embedding(token_ids, self.head_weight, padding_index=None)
        return hidden @ head_rows.mT

    def _apply_linear(self, inputs: Tensor, weight: Tensor, out_features: int, bias: Tensor | None) -> Tensor:
        """Apply each sample's own `weight` and `bias` to its one token in `inputs`."""
        if inputs.shape[:-1].numel() != self.sample_count:
            raise UnsupportedArchitectureError(
                f"a linear layer received {inputs.shape[:-1].numel()} tokens instead of {self.sample_count}"
            )
        flat_inputs = inputs.reshape(self.sample_count, -1)
        if weight not in self.matrices:
            self.matrices[weight] = GaussianMatrices(
                flat_inputs, out_features, self.stds[weight], self.max_step_count
            )
        result = self.matrices[weight](flat_inputs)
        if bias is not None:
            result += self._get_random_row(bias, 0) if bias in self.stds else bias
        return result.view(*inputs.shape[:-1], out_features)


class RandomInitSampler:
    """Samples each sequence from a new transformers initialization of the architecture of `model`.

    Each random parameter is modelled as Gaussian, with the standard deviation of one actual initialization.

    Args:
        model: The language model. Its weights are not used.
        one_token_context: Whether to follow the code of Goldblum et al., whose models are Markov chains: they
            condition only on the last token, use PyTorch's default initialization scales, and do not tie the
            head to the embedding.
    """

    def __init__(self, model: LanguageModel, one_token_context: bool = False) -> None:
        config = deepcopy(model.network.config)
        config.tie_word_embeddings = config.tie_word_embeddings and not one_token_context
        model_class = import_extra("transformers", "text").AutoModelForCausalLM
        self.network = model_class.from_config(config, dtype=torch.float32).eval().to(model.network.device)
        self.model = model
        self.one_token_context = one_token_context
        measured_stds = {
            parameter: parameter.detach().std().item() for parameter in self.network.parameters()
        }
        self.stds = {parameter: std for parameter, std in measured_stds.items() if std > 0}
        if one_token_context:
            self.stds |= _compute_pytorch_default_stds(self.network)
        self._bit_token_ids = torch.tensor(model.get_token_ids("01"), device=self.network.device)
        head_weight = self.network.get_output_embeddings().weight
        # Consecutive batches of the same `(sample_count, max_step_count)` share one mode, and so its buffers.
        self._get_weights_mode = lru_cache(1)(
            partial(_RandomWeightsMode, self.stds, head_weight, self._bit_token_ids)
        )

    def estimate_batch_size(self, length: int) -> int:
        """Return the largest batch of `length`-bit sequences whose state fits in `MAX_STATE_BYTES`."""
        step_count = BIT_TOKEN_COUNT if self.one_token_context else length
        embeddings = [module for module in self.network.modules() if isinstance(module, nn.Embedding)]
        table_ids = {id(module.weight) for module in [*embeddings, self.network.get_output_embeddings()]}
        # In each step, a matrix stores one input vector and one output vector.
        floats_per_step = sum(
            sum(parameter.shape) for parameter in self.stds if id(parameter) not in table_ids
        )
        bytes_per_sequence = FLOAT32_BYTES * step_count * floats_per_step
        return max(1, min(MAX_BATCH_SIZE, MAX_STATE_BYTES // bytes_per_sequence))

    @torch.no_grad()
    def sample_bits(self, sample_count: int, length: int) -> Tensor:
        """Sample `(sample_count, length)` bits in one batch. See `estimate_batch_size` for its size."""
        if self.one_token_context:
            return self._sample_markov_chains(sample_count, length)
        with self._get_weights_mode(sample_count, length):
            return sample_tokens(self.network, self.model.start, self._bit_token_ids, sample_count, length)

    def _sample_markov_chains(self, sample_count: int, length: int) -> Tensor:
        """Compute each initialization's 2×2 transition matrix, and sample one chain from it."""
        logits = []
        with self._get_weights_mode(sample_count, BIT_TOKEN_COUNT):
            for token_id in self._bit_token_ids:
                output = self.network(token_id.expand(sample_count, 1), use_cache=False)
                logits.append(output.logits)
        transitions = torch.cat(logits, dim=1).softmax(dim=2)  # (samples, previous bit, next bit)
        probability_of_one = transitions[..., 1].cpu()

        bits = [torch.randint(2, (sample_count, 1))]
        while len(bits) < length:
            next_probability = probability_of_one.gather(1, bits[-1])
            bits.append(next_probability.bernoulli().long())
        return torch.cat(bits, dim=1)


def _compute_pytorch_default_stds(network: nn.Module) -> dict[Tensor, float]:
    """Return the default stds, treating uniform weights and biases as Gaussians of equal variance."""
    stds: dict[Tensor, float] = {}
    for module in network.modules():
        weight = getattr(module, "weight", None)
        if isinstance(module, nn.Embedding):
            stds[module.weight] = 1.0
        elif isinstance(weight, Tensor) and weight.ndim == 2:
            input_dim = 1 if isinstance(module, nn.Linear) else 0  # GPT-2's `Conv1D` is transposed
            fan_in = weight.shape[input_dim]
            for parameter in module.parameters():
                stds[parameter] = 1 / math.sqrt(3 * fan_in)
    return stds

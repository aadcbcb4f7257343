"""The origin of each tensor of a traced step: the batch, a factory function or the parameters.

To repeat a step's recorded calls on other examples, the arguments with one row per example must be told from
those that all examples share. Shapes are ambiguous, so the tracer reports where each tensor comes from:

- *Batch data* is a tensor of the batch, or derives from one by calls without parameters (*preprocessing*).
- A *factory output* is created from a shape, as by `torch.zeros`, and may have a row per example.
- A *traced* tensor is the output of a recorded call, which is a call that depends on parameters.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from nflkit.utils.pytree import list_tensors

FACTORY_FUNCTION_NAMES = {"empty", "full", "ones", "rand", "randint", "randn", "zeros"}


class Provenance:
    """Classifies tensors by `id`. It keeps them alive, so that no `id` is reused.

    Args:
        batch: The step's batch.

    Attributes:
        batch_tensors: The tensors of the batch and those that preprocessing derived from them, by `id`.
            `mark_as_batch_data` and `propagate_origin` add to it.
    """

    def __init__(self, batch: Any) -> None:
        self.batch_tensors = _index_by_id(list_tensors(batch))
        self._factory_tensors: dict[int, Tensor] = {}  # created from a shape, possibly with the batch size
        self._traced_tensors: dict[int, Tensor] = {}

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the output of a recorded call."""
        return id(tensor) in self._traced_tensors

    def depends_on_parameters(self, tensor: Tensor) -> bool:
        return self.is_traced(tensor) or isinstance(tensor, nn.Parameter)

    def mark_as_traced(self, tensors: Iterable[Tensor]) -> None:
        self._traced_tensors.update(_index_by_id(tensors))

    def mark_as_batch_data(self, tensors: Iterable[Tensor]) -> None:
        self.batch_tensors.update(_index_by_id(tensors))

    def mark_as_factory_output(self, tensors: Iterable[Tensor]) -> None:
        self._factory_tensors.update(_index_by_id(tensors))

    def clear_traced_tensors(self) -> None:
        self._traced_tensors.clear()

    def propagate_origin(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Give the `outputs` of a preprocessing call the origin of its `inputs`."""
        input_ids = {id(tensor) for tensor in inputs}
        if not self.batch_tensors.keys().isdisjoint(input_ids):
            self.mark_as_batch_data(outputs)
        elif not self._factory_tensors.keys().isdisjoint(input_ids):
            self.mark_as_factory_output(filter(_may_have_example_rows, outputs))

    def select_per_example_tensors(self, inputs: Iterable[Tensor], root: nn.Module) -> list[Tensor]:
        """Return the tensors among `inputs` that have one row per example.

        The length is not sufficient: position indices and causal masks have as many rows as the batch
        whenever the sequence length equals the batch size.

        Args:
            inputs: The tensors that a network receives.
            root: The module whose buffers are shared by all examples.
        """
        candidates = [tensor for tensor in inputs if tensor.ndim and not isinstance(tensor, nn.Parameter)]
        selected = [tensor for tensor in candidates if id(tensor) in self.batch_tensors]
        if selected:
            selected += [tensor for tensor in candidates if id(tensor) in self._factory_tensors]
        else:  # the step created its inputs outside torch, as a tokenizer does
            buffers = _index_by_id(root.buffers())
            selected = [tensor for tensor in candidates if id(tensor) not in buffers]
        return [tensor for tensor in selected if len(tensor) == len(selected[0])]


def _index_by_id(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in tensors}


def _may_have_example_rows(tensor: Tensor) -> bool:
    """Exclude scalars, and square masks such as `ones(T, T).triu()`."""
    is_square_matrix = tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]
    return tensor.ndim > 0 and not is_square_matrix

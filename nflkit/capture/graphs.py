"""Replaying a function of tensors as CUDA graphs, one for each signature of its arguments.

A *capture* records the kernels that a call launches. A *replay* launches them again on the same memory
without running Python, so new arguments are first copied into the captured call's input tensors.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, cuda

from nflkit import _compat
from nflkit.utils.device import pin_memory
from nflkit.utils.validation import get_first_line

log = logging.getLogger("lightning.pytorch.nflkit")

GRAPH_DEVICE_TYPE = "cuda"
MAX_GRAPH_COUNT = 8
WARMUP_CALL_COUNT = 2  # The first call initializes libraries, and the second is checked for synchronization.
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


@dataclass(frozen=True)
class _CapturedCall:
    graph: cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class GraphedFunction:
    """Calls `function` eagerly until a signature has been seen `WARMUP_CALL_COUNT` times, then replays it.

    The arguments are nested tuples and lists. Their tensors are moved to `device`; the signature consists of
    the tensors' shapes and dtypes and of all other values, which must be hashable. Every call executes the
    function's kernels exactly once. The next call may overwrite the outputs, so the caller copies what it
    keeps.

    Signatures beyond the first `MAX_GRAPH_COUNT` run eagerly. So does every call once `function` has
    synchronized with the host or failed to be captured.

    Attributes:
        enabled: Whether graphs are used. It is False on devices other than CUDA, and becomes False
            after a synchronization or a failed capture.
        replay_count: The number of calls that were replayed.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device, enabled: bool = True) -> None:
        self.function = function
        self.device = device
        self.enabled = enabled and device.type == GRAPH_DEVICE_TYPE
        self.replay_count = 0
        self._call_counts: Counter[Hashable] = Counter()
        self._captured_calls: dict[Hashable, _CapturedCall] = {}
        if self.enabled:
            self._stream = cuda.Stream(device)
            self._memory_pool = cuda.graph_pool_handle()

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = _compat.flatten_tree(arguments)
        if not self.enabled:
            return self.function(*_compat.unflatten_tree(self._move_to_device(leaves), structure))

        signature = (structure, *(_describe_leaf(leaf) for leaf in leaves))
        captured = self._captured_calls.get(signature)
        if captured is None:
            return self._warm_up_or_capture(signature, leaves, structure)
        for static_input, tensor in zip(captured.inputs, _select_tensors(leaves), strict=True):
            static_input.copy_(pin_memory(tensor), non_blocking=True)
        return self._replay_graph(captured)

    def _warm_up_or_capture(self, signature: Hashable, leaves: list[Any], structure: Any) -> Any:
        """Run a call whose signature has no graph yet, and capture one once the warmup is complete."""
        # A graph reads its inputs from fixed addresses, so it needs copies that it can overwrite later.
        leaves = self._move_to_device(leaves, copy=True)
        call = partial(self.function, *_compat.unflatten_tree(leaves, structure))
        if len(self._captured_calls) == MAX_GRAPH_COUNT:
            return call()
        self._call_counts[signature] += 1
        if self._call_counts[signature] < WARMUP_CALL_COUNT:
            return self._run_on_capture_stream(call)
        if self._call_counts[signature] == WARMUP_CALL_COUNT:
            return self._run_and_detect_synchronization(call)
        captured = self._capture_call(call, _select_tensors(leaves))
        if captured is None:
            return call()
        self._captured_calls[signature] = captured
        return self._replay_graph(captured)

    def release_graphs(self) -> None:
        """Free the graphs now. The garbage collector could otherwise free one during another capture."""
        self._captured_calls.clear()
        self._call_counts.clear()
        if self.enabled:
            self._memory_pool = cuda.graph_pool_handle()

    def _move_to_device(self, leaves: list[Any], copy: bool = False) -> list[Any]:
        return [
            leaf.to(self.device, non_blocking=True, copy=copy) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        ]

    def _replay_graph(self, captured: _CapturedCall) -> Any:
        captured.graph.replay()
        self.replay_count += 1
        return captured.outputs

    def _run_on_capture_stream(self, call: Callable[[], Any]) -> Any:
        """Run `call` eagerly on the side stream, as a warmup requires, in order with the current stream."""
        main_stream = cuda.current_stream(self.device)
        self._stream.wait_stream(main_stream)
        try:
            with cuda.stream(self._stream):
                return call()
        finally:
            main_stream.wait_stream(self._stream)

    def _run_and_detect_synchronization(self, call: Callable[[], Any]) -> Any:
        """Run `call` eagerly, and disable graphs if it waits for the device, which a graph cannot do."""
        previous_mode = cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._run_on_capture_stream(call)
            finally:
                cuda.set_sync_debug_mode(previous_mode)
        for warning in caught:
            if SYNCHRONIZATION_WARNING in str(warning.message):
                self._disable_graphs(f"it synchronizes with the host at {warning.filename}:{warning.lineno}")
                break
        return outputs

    def _capture_call(self, call: Callable[[], Any], inputs: list[Tensor]) -> _CapturedCall | None:
        """Capture `call` without executing its kernels. On failure, disable graphs and return None."""
        graph = cuda.CUDAGraph()
        try:
            outputs = self._record_graph(graph, call, self._memory_pool)
        except RuntimeError as error:
            self._disable_graphs(f"its capture failed with: {get_first_line(error)}")
            # A failed capture leaves the device's generator in capture mode until another capture ends.
            self._record_graph(cuda.CUDAGraph(), partial(torch.zeros, 1, device=self.device), None)
            return None
        return _CapturedCall(graph, inputs, outputs)

    def _record_graph(self, graph: cuda.CUDAGraph, call: Callable[[], Any], memory_pool: Any) -> Any:
        # The outer context restores the stream if capture_end raises. The threads of NCCL and of DataLoader
        # call CUDA meanwhile, which only the thread-local mode allows.
        with (
            cuda.stream(cuda.current_stream(self.device)),
            cuda.graph(graph, memory_pool, self._stream, capture_error_mode="thread_local"),
        ):
            return call()

    def _disable_graphs(self, reason: str) -> None:
        log.warning("Part of the training step runs without CUDA graphs, because %s", reason)
        self.release_graphs()
        self.enabled = False


def _select_tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _describe_leaf(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf

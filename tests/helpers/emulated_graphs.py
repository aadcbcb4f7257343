"""The semantics of CUDA graphs on the CPU: a replay repeats recorded operators on the recorded memory.

No Python of the captured function runs in a replay, and a capture has no effect, as on a GPU.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nflkit.capture import graphs


def list_tensor_leaves(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.saved_storages = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        if operator.namespace != "aten":  # the profiler's annotations
            return operator(*args, **kwargs)
        inputs = list_tensor_leaves((args, kwargs))
        for tensor in inputs:
            if get_storage_address(tensor) not in self.saved_storages:
                storage = tensor.untyped_storage()
                self.saved_storages[storage.data_ptr()] = (storage, storage.clone())
        # Aliases keep today's addresses and strides, whatever later happens to the Python objects.
        recorded_arguments = tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs))
        outputs = operator(*args, **kwargs)
        input_addresses = set(map(get_storage_address, inputs))
        new_outputs = [
            None if get_storage_address(tensor) in input_addresses else torch.ops.aten.alias(tensor)
            for tensor in list_tensor_leaves(outputs)
        ]
        if torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *recorded_arguments, new_outputs))
        return outputs

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, recorded_outputs in self.calls:
                outputs = list_tensor_leaves(operator(*args, **kwargs))
                for recorded, output in zip(recorded_outputs, outputs, strict=True):
                    if recorded is not None:
                        recorded.copy_(output)


@contextmanager
def capture_graph(graph, *args, **kwargs):
    try:
        with torch.random.fork_rng(devices=[]), graph:
            yield
    finally:
        for storage, saved in graph.saved_storages.values():
            storage.copy_(saved)


def emulate_cuda_graphs(monkeypatch):
    """Make `GraphedFunction` capture and replay on the CPU."""
    monkeypatch.setattr(graphs, "GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    replacements = {
        "CUDAGraph": EmulatedGraph,
        "graph": capture_graph,
        "stream": nullcontext,
    }
    for name in (
        "Stream",
        "current_stream",
        "graph_pool_handle",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        replacements[name] = Mock()
    monkeypatch.setattr(graphs, "cuda", Mock(spec=[], **replacements))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)

"""Each private API behaves as nflkit assumes. A failure here points at an upgrade of torch or Lightning."""

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler, SequentialSampler
from torch.utils.tensorboard import SummaryWriter

from nflkit import _compat
from nflkit.utils.module_state import patch_attributes
from tests.helpers import Line, LineData, create_quiet_trainer


def collect_per_batch(read, module=None, **options):
    module = Line() if module is None else module
    values = []
    callback = LambdaCallback(on_after_backward=lambda trainer, _: values.append(read(trainer)))
    create_quiet_trainer(callbacks=[callback], **{"max_steps": 4} | options).fit(module, LineData())
    return values


def test_normalization_base_classes():
    assert isinstance(nn.SyncBatchNorm(1), _compat.BatchNormBase)
    assert not isinstance(nn.InstanceNorm1d(1), _compat.BatchNormBase)
    assert isinstance(nn.InstanceNorm1d(1), _compat.NormBase)


def test_flattened_tree_is_restored():
    leaves, structure = _compat.flatten_tree((1, [2, 3]))
    assert leaves == [1, 2, 3]
    assert _compat.unflatten_tree([4, 5, 6], structure) == (4, [5, 6])


def test_module_registries():
    layer = nn.BatchNorm1d(1)
    assert list(_compat.get_child_modules(nn.Sequential(layer)).values()) == [layer]
    assert list(_compat.get_own_parameters(layer)) == ["weight", "bias"]
    assert "running_mean" in _compat.get_own_buffers(layer)


@pytest.mark.parametrize("attribute", [_compat.PARAMETERS_ATTRIBUTE, _compat.BUFFERS_ATTRIBUTE])
def test_patched_registry_is_used_by_the_module(attribute):
    layer = nn.BatchNorm1d(1)
    with patch_attributes([(layer, attribute, {"replacement": torch.ones(1)})]):
        assert "replacement" in layer.state_dict()


def test_module_compiled_in_place_is_detected():
    layer = nn.Linear(1, 1)
    assert not _compat.is_compiled_in_place(layer)
    layer.compile()
    assert _compat.is_compiled_in_place(layer)
    assert _compat.COMPILED_CALL_ATTRIBUTE in vars(layer)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hook_is_detected(kind):
    layer = nn.Linear(1, 1)
    assert not _compat.has_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert _compat.has_hooks(layer)


def test_communication_hook_is_detected():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(nn.Linear(1, 1))
        assert not _compat.has_communication_hook(model)
        model.register_comm_hook(None, noop_hook)
        assert _compat.has_communication_hook(model)
    finally:
        torch.distributed.destroy_process_group()


def test_copy_changes_values_and_version():
    tensor = torch.zeros(2)
    version = _compat.get_tensor_version(tensor)
    _compat.copy_tensors([tensor], [torch.ones(2)])
    assert tensor.tolist() == [1, 1]
    assert _compat.get_tensor_version(tensor) > version


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoint_is_detected_inside_and_in_the_graph(use_reentrant):
    states = []

    def record_state(tensor):
        states.append((_compat.is_forward_ad_enabled(), _compat.has_saved_tensor_hooks()))
        return tensor.sin()

    inputs = torch.ones(1, requires_grad=True)
    plain_node = record_state(inputs).grad_fn
    outputs = checkpoint(record_state, inputs, use_reentrant=use_reentrant)
    node = outputs.grad_fn
    assert states == [(True, False), (not use_reentrant, not use_reentrant)]
    assert _compat.is_reentrant_checkpoint(node) == use_reentrant
    assert any(_compat.iterate_unpack_hooks(node)) != use_reentrant
    assert not any(_compat.iterate_unpack_hooks(plain_node))


def test_only_accumulation_node_has_leaf_tensor():
    leaf = torch.ones(1, requires_grad=True)
    node = leaf.sin().grad_fn
    assert _compat.get_leaf_tensor(node) is None
    assert _compat.get_leaf_tensor(node.next_functions[0][0]) is leaf


def test_callback_runs_after_the_backward_pass():
    inputs = torch.ones((), requires_grad=True)
    gradients = []
    loss = 3 * inputs
    loss.register_hook(lambda _: _compat.call_after_backward(lambda: gradients.append(inputs.grad)))
    loss.backward()
    assert gradients == [3]


def test_dynamo_settings_are_patched():
    with _compat.patch_dynamo_config({"recompile_limit": 77, "suppress_errors": True}):
        assert torch._dynamo.config.recompile_limit == 77


def test_bfloat16_support_is_a_boolean():
    assert isinstance(_compat.is_onednn_bfloat16_supported(), bool)


def test_fused_optimizer_can_be_clipped_in_bfloat16():
    class FusedLine(Line):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), fused=True)
            _compat.disable_fused_unscaling(optimizer)
            return optimizer

    assert len(collect_per_batch(id, FusedLine(), precision="bf16-mixed", gradient_clip_val=1)) == 4


def test_file_writer_writes_to_the_log_directory():
    with SummaryWriter("logs") as writer:
        assert _compat.get_file_writer(writer).get_logdir() == "logs"


def test_trainer_is_none_until_attached():
    module = Line()
    assert _compat.get_trainer(module) is None
    assert collect_per_batch(lambda trainer: _compat.get_trainer(module) is trainer, module) == [True] * 4


def test_compile_wrapper_is_found_on_an_unwrapped_module():
    module = Line()
    assert _compat.get_compile_wrapper(module) is None
    with torch.compiler.set_stance("force_eager"):
        collect_per_batch(id, torch.compile(module))
    assert callable(_compat.get_compile_wrapper(module))


def test_logging_steps_follow_the_interval():
    assert collect_per_batch(_compat.is_logging_step, log_every_n_steps=2) == [False, True] * 2


def test_accumulating_batches_precede_the_optimizer_step():
    assert collect_per_batch(_compat.is_accumulating, accumulate_grad_batches=2) == [True, False] * 4


def test_forward_only_epoch_of_weight_averaging_is_detected():
    module = Line()
    module.norm = nn.BatchNorm1d(1)
    flags = []
    record = LambdaCallback(
        on_train_epoch_start=lambda trainer, _: flags.append(_compat.skips_backward(trainer))
    )
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1)
    create_quiet_trainer(max_epochs=2, callbacks=[averaging, record]).fit(module, LineData())
    assert flags == [False, False, True]


@pytest.mark.parametrize(("max_epochs", "expected"), [(None, True), (3, False)])
def test_default_length_is_detected(max_epochs, expected):
    def read_and_stop(trainer):
        trainer.should_stop = True
        return _compat.has_default_length(trainer)

    assert collect_per_batch(read_and_stop, max_steps=-1, max_epochs=max_epochs) == [expected]


def test_spawning_strategy_is_detected():
    assert _compat.spawns_processes(DDPStrategy(start_method="spawn"))
    assert not _compat.spawns_processes(DDPStrategy())


def test_wrapped_sampler_is_found():
    sampler = SequentialSampler(range(4))
    assert _compat.get_wrapped_sampler(DistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler
    assert _compat.get_wrapped_sampler(DistributedSampler(range(4), num_replicas=2, rank=0)) is None


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_default_methods_are_told_from_overrides(package):
    assert _compat.is_lightning_default(package.LightningModule.forward)
    assert _compat.is_lightning_default(package.LightningDataModule.on_after_batch_transfer)
    assert not _compat.is_lightning_default(Line.forward)


def test_compiled_module_prefixes_parameter_names():
    assert f"{_compat.COMPILED_MODULE_NAME}.weight" in torch.compile(nn.Linear(1, 1)).state_dict()

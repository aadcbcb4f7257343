import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nflkit import InputError
from nflkit.certification.evaluation import call_module, count_errors, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from tests.helpers import run_python
from tests.helpers.hypercube_task import HypercubeModule, sample_dataset


def count_errors_from_logits(logits, labels, smoothing=None):
    data = EvaluationSet.from_data(DataLoader(TensorDataset(logits, labels), 2))
    return count_errors(nn.Linear(1, 1), lambda _, inputs: inputs, data, smoothing)


def test_counts_include_ties_and_non_finite_logits():
    logits = torch.tensor([[3, 1], [1, 3], [2, 2], [1, torch.nan], [1, 9]]).log()
    counts = count_errors_from_logits(logits, torch.tensor([0.0, 0, 1, 1, 1]), smoothing=0.2)
    assert (counts.example_count, counts.error_count, counts.near_tie_count, counts.largest_class_size) == (
        5,
        3,
        1,
        3,
    )
    smoothed = 0.8 * torch.tensor([0.75, 0.25, 0.5, 0, 0.9]) + 0.1
    assert counts.log_loss == pytest.approx(-smoothed.log().mean().item())


@pytest.mark.parametrize("index", [0, 4])
@pytest.mark.parametrize(
    ("label", "message"), [(2, "from 0 to 1"), (-1, "from 0 to 1"), (0.5, "one class index")]
)
def test_invalid_label_is_rejected_in_any_batch(label, message, index):
    labels = [0] * 5
    labels[index] = label
    with pytest.raises(InputError, match=message):
        count_errors_from_logits(torch.zeros(5, 2), torch.tensor(labels), smoothing=0.1)


def test_scalar_read_count_is_independent_of_batch_count():
    def count_scalar_reads(example_count):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            count_errors(
                HypercubeModule().eval(),
                call_module,
                EvaluationSet(sample_dataset(example_count), range(example_count), None, 8),
            )
        return sum(event.name == "aten::item" for event in profile.events())

    assert count_scalar_reads(80) == count_scalar_reads(8) > 0


def get_precision_flags():
    backends = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    flags = [operation.fp32_precision for operation in operations]
    for owner in (backends.cudnn, backends.cuda.matmul):
        try:
            flags.append(owner.allow_tf32)
        except RuntimeError:
            flags.append("inconsistent")
    return flags


def check_precision_flags():
    """Runs in a subprocess, because the flags are global and cannot all be reset."""
    for configure in [
        lambda: None,
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "none"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    ]:
        configure()
        before = get_precision_flags()
        with use_float32_inference(nn.Linear(1, 1)):
            assert get_precision_flags() == ["ieee"] * 4 + [False] * 2
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cudnn.enabled
            assert get_precision_flags() == ["ieee"] * 4 + [False] * 2
        assert get_precision_flags() == before


def test_float32_inference_temporarily_disables_tf32_in_both_apis():
    result = run_python("-c", f"from {__name__} import check_precision_flags; check_precision_flags()")
    assert result.returncode == 0, result.stderr

import pytest
import torch

from nflkit.functional.repeats import RepeatCounter, hash_rows


def measure_repeat_rate(example_count, changed_share, batch_size=128):
    generator = torch.Generator().manual_seed(0)
    counter = RepeatCounter()
    for _ in range(2):
        inputs = torch.randperm(example_count, generator=generator).double().unsqueeze(1)
        is_changed = torch.rand(example_count, 1, generator=generator) < changed_share
        inputs = torch.where(is_changed, -torch.rand(example_count, 1, generator=generator), inputs)
        for batch in inputs.split(batch_size):
            if counter.needs_inputs:
                counter.record_inputs([batch])
        counter.finish_epoch(example_count)
    return counter.repeat_rate


@pytest.mark.parametrize("example_count", [2000, 100_000])
@pytest.mark.parametrize(("changed_share", "expected"), [(0, 1), (0.3, 0.49), (1, 0)])
def test_repeat_rate_is_share_of_unchanged_inputs(example_count, changed_share, expected):
    assert measure_repeat_rate(example_count, changed_share) == pytest.approx(expected, abs=0.1)


def test_sample_that_is_too_small_counts_as_augmented():
    assert measure_repeat_rate(10_000, changed_share=0, batch_size=1) == 0


def test_distinct_binary_rows_have_distinct_hashes():
    rows = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 12)
    assert len(hash_rows([rows]).unique()) > 0.99 * len(rows)


def test_flipped_image_has_another_hash():
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert not torch.isin(hash_rows([images.flip(3)]), hash_rows([images])).any()


def test_batches_repeated_by_resuming_count_once():
    first, second = torch.arange(64.0).view(2, 32, 1)
    counter = RepeatCounter()
    for batches in ([first, first], [first, second]):
        for batch in batches:
            counter.record_inputs([batch])
        counter.finish_epoch(64)
    assert counter.repeat_rate == 1

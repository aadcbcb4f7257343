import pytest
from torch.utils.data import DataLoader

from nflkit.cli import recipes
from nflkit.exceptions import DataError, InputError, SettingError
from nflkit.runs.directory import DirectoryInUseError


class FailingDataset:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise self.error from DataError("the cause")


@pytest.fixture
def raise_in_worker(monkeypatch):
    """Return a function that makes `nflkit recipes` raise an exception in a DataLoader worker."""

    def patch_command(error):
        loader = DataLoader(FailingDataset(error), num_workers=1, multiprocessing_context="fork")
        monkeypatch.setattr(recipes, "run", lambda arguments: list(loader))

    return patch_command


@pytest.mark.parametrize(
    "error",
    [
        InputError("size: invalid"),
        DataError("size: invalid"),
        SettingError("size", "invalid"),
        DirectoryInUseError("size: invalid"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_input_error_from_worker_is_printed_without_traceback(run_cli, raise_in_worker, error):
    raise_in_worker(error)
    assert run_cli("recipes", status=2).err == "nflkit: size: invalid\n"


def test_bug_in_worker_keeps_its_traceback(run_cli, raise_in_worker):
    raise_in_worker(RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match=r"(?s)__getitem__.*a bug"):
        run_cli("recipes")

"""Procgen environments, run through envpool."""

from contextlib import closing

import numpy as np
import pytest

from nflkit import InputError, ProcgenData
from nflkit.rl import procgen
from tests.helpers.environments import requires_envpool


def run_random_policy(split, step_count=300, seed=0):
    """Return the frames, episode-end flags and level identifiers of each step under random actions."""
    actions = np.random.default_rng(0).integers(15, size=(step_count, 4))
    with closing(ProcgenData("starpilot", num_levels=3).open_environments(split, 4, seed)) as environments:
        environments.reset()
        transitions = [(*environments.step(action)[::2], environments.levels.copy()) for action in actions]
    return map(np.stack, zip(*transitions, strict=True))


@requires_envpool
def test_levels_of_splits_are_disjoint():
    train, val, test = (set(list(run_random_policy(split))[2].flat) for split in ("train", "val", "test"))
    assert train == {0, 1, 2}
    assert len(val) > 4 and len(test) > 4 and not (val & test or val & train or test & train)


@requires_envpool
def test_final_step_of_episode_returns_frame_of_next_level():
    frames, ended, levels = run_random_policy("test")
    assert ended.sum() > 4
    assert np.array_equal(ended[1:], levels[1:] != levels[:-1])
    change = np.abs(np.diff(frames.astype(int), axis=0)).mean((2, 3, 4))
    assert np.median(change[ended[1:]]) > 2 * np.median(change[1:][ended[1:-1]])


@requires_envpool
def test_seed_determines_frames():
    first, same_seed, other_seed = (next(run_random_policy("test", 5, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, same_seed) and not np.array_equal(first, other_seed)


def test_missing_system_library_error_includes_install_command(monkeypatch):
    def raise_import_error(*args):
        raise ImportError("libQt5Gui.so.5: cannot open shared object file")

    monkeypatch.setattr(procgen, "import_extra", raise_import_error)
    with pytest.raises(InputError, match="apt-get install libqt5gui5"):
        ProcgenData("jumper").prepare_data()

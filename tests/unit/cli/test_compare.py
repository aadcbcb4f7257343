import json

import pytest

from tests.helpers import run_python
from tests.helpers.stored_runs import write_run, write_seeds


@pytest.fixture
def runs():
    return [write_run("a", {"val/accuracy": 0.5}), write_run("b", {"val/accuracy": 0.75}, lr=1, seconds=20)]


def test_one_seed_prints_difference_time_and_seed_sweep_command(run_cli, runs):
    output = run_cli("compare", *runs).out
    for expected in ["+25.00 points", "2.00×", "One seed allows no interval", "--sweep.seed_everything="]:
        assert expected in output


def test_difference_within_noise_is_stated(run_cli):
    runs = write_seeds("a", [0.5, 0.6]) + write_seeds("b", [0.6, 0.55], lr=1)
    assert "b0, b1 is within noise of a0, a1 over 2 paired seeds" in run_cli("compare", *runs).out


def test_json_has_difference(run_cli, runs):
    content = json.loads(run_cli("compare", *runs, "--json").out)
    assert content["variants"][1]["difference"] == {"mean": 0.25, "interval": None, "pair_count": 1}


def test_error_names_flag(run_cli, runs):
    output = run_cli("compare", *runs, "--metric=val/acuracy", status=2)
    assert "--metric: 'val/acuracy' is not known. Did you mean 'val/accuracy'?" in output.err


def test_control_characters_are_escaped(run_cli, runs):
    output = run_cli("compare", runs[0], runs[1].rename("b\x1b[31m")).out
    assert "\x1b" not in output
    assert r"b\x1b[31m" in output


def test_compare_and_help_do_not_import_torch(runs):
    script = """
import contextlib, sys
from nflkit.cli.main import COMMANDS, main
assert main(["compare", "a", "b"]) == 0
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "torch" not in sys.modules
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr

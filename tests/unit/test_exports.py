import pytest

import nflkit
from nflkit import exceptions
from tests.helpers import run_python

# A None entry in `sys.modules` makes Python treat the module as not installed.
IMPORT_WITHOUT_RL_EXTRA = (
    "import sys\nsys.modules.update(stable_baselines3=None, gymnasium=None)\nimport nflkit\n"
)


def test_import_does_not_load_torch():
    process = run_python("-c", "import sys, nflkit\nnflkit.InputError\nprint('torch' in sys.modules)")
    assert process.stdout.strip() == "False", process.stderr


def test_star_import_omits_rl_exports_without_extra():
    code = "from nflkit import *\nprint(EDRegularizer.__name__, 'PPO' in globals(), 'PPO' in dir(nflkit))"
    process = run_python("-c", IMPORT_WITHOUT_RL_EXTRA + code)
    assert process.stdout.split() == ["EDRegularizer", "False", "False"], process.stderr


@pytest.mark.parametrize("name", ["EnvironmentData", "PPO", "ProcgenData", "SB3EDRegularizer"])
def test_rl_export_names_missing_extra(name):
    process = run_python("-c", f"{IMPORT_WITHOUT_RL_EXTRA}nflkit.{name}")
    assert "pip install '.[rl]'" in process.stderr


def test_every_exception_is_exported():
    expected = {name for name, value in vars(exceptions).items() if isinstance(value, type)}
    assert expected <= set(nflkit.__all__)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'EDRegulariser'"):
        _ = nflkit.EDRegulariser

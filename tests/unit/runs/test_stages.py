from pathlib import Path

from nflkit.runs.stages import compute_stage_identity


def test_identity_of_unset_path_is_independent_of_file_named_none():
    config = {"data": {"init_args": {"test_path": None}}}
    Path("None").touch()
    assert compute_stage_identity(config)["data"]["init_args"] == {"test_path": None}


def test_identity_resolves_relative_path():
    Path("table.csv").touch()
    identity = compute_stage_identity({"data": {"init_args": {"path": "./table.csv"}}})
    assert identity["data"]["init_args"] == {"path": str(Path.cwd() / "table.csv")}

import bz2
import json
import math
from pathlib import Path

import numpy as np
import pytest

from nflkit.model_selection.guarantee import compute_expected_regret
from nflkit.probes import compress

TEXT = b"".join(b"the square of %d is %d\n" % (number, number**2) for number in range(3000))


def test_compress_treats_directory_as_concatenated_files(run_cli, monkeypatch):
    monkeypatch.setattr(compress, "CHUNK_BYTES", 1000)
    Path("texts/later").mkdir(parents=True)
    Path("texts/a.txt").write_bytes(TEXT[:12_345])
    Path("texts/later/b.txt").write_bytes(TEXT[12_345:])
    assert run_cli("probe", "compress", "texts", "--out", "out").out.count("is rejected") == 2
    result = json.loads(Path("out/result.json").read_text())
    assert (result["files"], result["size"], result["compressed"]) == (
        2,
        len(TEXT),
        len(bz2.compress(TEXT)),
    )
    shuffled_text = np.random.default_rng(1).permutation(np.frombuffer(TEXT, np.uint8)).tobytes()
    assert result["shuffled"] == pytest.approx(len(bz2.compress(shuffled_text)), rel=0.01)
    assert result["log10_p_uniform"] == pytest.approx((result["compressed"] - len(TEXT)) * math.log10(256))
    assert Path("out/figures/compress.png").is_file()
    assert "already holds a result" in run_cli("probe", "compress", "texts", "--out", "out", status=2).err


def test_compress_rejects_empty_file(run_cli):
    Path("empty").touch()
    assert "empty contains 0 bytes" in run_cli("probe", "compress", "empty", status=2).err


def test_compress_rejects_missing_path(run_cli):
    assert "does not exist" in run_cli("probe", "compress", "absent", status=2).err


def test_penalized_polynomial_has_low_error_at_small_and_large_sample_sizes(run_cli):
    run_cli("probe", "polynomial", "--repeats=5")
    errors = json.loads(Path("runs/polynomial/result.json").read_text())["mean_squared_error"]["cos(3πx/2)"]
    assert errors["degree 10, penalized"][0] < errors["degree 10"][0] / 10
    assert errors["degree 10, penalized"][-1] < errors["degree 2"][-1] / 10


def test_nfl_results_satisfy_theorem_and_bounds(run_cli):
    run_cli("probe", "nfl", "--repeats=10", "--out=out")
    result = json.loads(Path("out/result.json").read_text())
    assert result["error_counts"] == [1, 3, 3, 1]
    assert {error for curve in result["off_training_set_error"]["uniform"].values() for error in curve} == {
        0.5
    }
    assert max(result["off_training_set_error"]["simple"]["best of all"]) < 0.4
    simple, uniform = (result["risks"][prior] for prior in ("simple", "uniform"))
    assert (
        simple["ERM"]["bound"][-1]
        == pytest.approx(0.1 + compute_expected_regret(360, 512))
        == pytest.approx(0.1758, abs=1e-4)
    )
    for name in ("ERM", "validation", "nearest neighbours"):
        assert np.less(simple[name]["iid"], simple[name]["bound"]).all()
    assert np.greater(simple["anti-ERM"]["iid"], simple["anti-ERM"]["bound"]).all()
    assert all(abs(np.mean(curves["ots"]) - 0.5) < 0.01 for curves in uniform.values())

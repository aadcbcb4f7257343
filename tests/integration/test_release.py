"""Compatibility with the files and documented examples of version 0.1.0, which wrote the fixtures."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import nflkit
from tests.helpers.project_paths import FIXTURE_DIRECTORY
from tests.release_fixtures import (
    FINISHED_RUNS,
    INTERRUPTED_RUNS,
    collect_names,
    fit_run,
    get_data_path,
    predict_rows,
    read_scalars,
    restore_run,
    write_inputs,
)

RELEASE_DIRECTORY = FIXTURE_DIRECTORY / "v0_1_0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
NAMES = json.loads((RELEASE_DIRECTORY / "names.json").read_text())
TOLERANCE = {"rel": 1e-3, "abs": 1e-5}  # covers float32 kernels that differ between processors


def copy_run(name):
    return restore_run(RELEASE_DIRECTORY, name)


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_new_run_has_all_released_keys_metrics_and_seed_labels(name):
    write_inputs(RELEASE_DIRECTORY)
    actual = collect_names(name)
    missing = {
        path: sorted(difference)
        for path, expected in NAMES[name].items()
        if (difference := set(expected) - set(actual.get(path, ())))
    }
    assert missing == {}


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_interrupted_run_resumes_to_released_values(run_cli, name):
    run = copy_run(name)
    output = run_cli("fit", f"{name}.yaml", "--out", run)
    assert "Resuming from" in output.out + output.err
    results = read_json(run / "result.json")["stages"]["main"]
    for actual, expected in [
        (results, EXPECTED["results"][name]),
        (read_scalars(run / "main"), EXPECTED["scalars"][name]),
    ]:
        assert {key: actual.get(key) for key in expected} == pytest.approx(expected, **TOLERANCE)


def test_resumed_subspace_run_verifies_with_original_prior():
    run = copy_run("interrupted_subspace")
    checkpoint = torch.load(run / "main/checkpoints/resume.ckpt", weights_only=True)
    expected = checkpoint["callbacks"]["PACBayesBound"]["prior"]["tensors"]
    certificate = fit_run(run.name).certificate
    torch.testing.assert_close(load_file(run / "prior.safetensors"), expected, rtol=0, atol=0)
    assert nflkit.verify(run, "images").bound == certificate.bound


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_is_not_retrained(name):
    run = copy_run(name)
    expected = read_json(run / "result.json")
    modification_times = {
        file: file.stat().st_mtime_ns for file in run.rglob("*.safetensors") if file.parent != run
    }
    actual = fit_run(name).summary
    assert actual["stages"] == expected["stages"]
    assert modification_times
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}


def test_sweep_summary_matches_release():
    result_file = copy_run("sweep") / "result.json"
    expected = read_json(result_file)
    result_file.unlink()
    actual = fit_run("sweep").summary
    assert actual["chosen"] == expected["chosen"]
    assert actual["selection"]["errors"] == expected["selection"]["errors"]
    for key in ("bound", "regret"):
        assert actual["selection"][key] == pytest.approx(expected["selection"][key])
    assert actual["correlations"] == pytest.approx(expected["correlations"])


def test_refitted_mixture_matches_released_weights():
    run = copy_run("staged")
    result = read_json(run / "result.json")
    expected = result["stages"].pop("mix")
    (run / "result.json").write_text(json.dumps(result))
    shutil.rmtree(run / "mix")
    actual = fit_run("staged").results["mix"]
    assert {key: actual.get(key) for key in expected} == pytest.approx(expected, **TOLERANCE)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_predictions_match_release(name):
    copy_run(name)
    labels, confidences = zip(*predict_rows(name), strict=True)
    expected_labels, expected_confidences = zip(*EXPECTED["predictions"][name], strict=True)
    assert labels == expected_labels
    assert confidences == pytest.approx(expected_confidences, abs=1e-3)


@pytest.mark.parametrize("name", ["scattering", "subspace", "table"])
def test_released_certificate_verifies(name):
    run = copy_run(name)
    expected = read_json(run / "certificate.json")
    actual = nflkit.verify(run, get_data_path(name))
    assert (actual.errors, actual.bits, actual.sha256) == (
        expected["errors"],
        expected["bits"],
        expected["sha256"],
    )
    assert actual.bound == pytest.approx(expected["bound"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("staged", "mixture/weight/convnet"),
        ("sweep", "has the lowest validation error"),
        ("scattering", "With 95% confidence"),
        ("subspace", "With 95% confidence"),
        ("interrupted_regularized", "nflkit.EDRegularizer"),
    ],
)
def test_report_renders_released_run(run_cli, name, expected):
    run = copy_run(name)
    run_cli("report", run)
    page = (run / "report.html").read_text("utf-8")
    assert expected in page
    assert "data:image/png" in page


@pytest.mark.parametrize("file", sorted(RELEASE_DIRECTORY.glob("examples/*.txt")), ids=lambda file: file.stem)
def test_released_python_example_runs(file):
    exec(file.read_text("utf-8").replace("Trainer(", "Trainer(devices=1, "), {"__name__": "example"})

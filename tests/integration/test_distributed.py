"""Two torchrun nodes on loopback, compared with reference implementations and with one process."""

import json
import socket
import subprocess
from contextlib import ExitStack

import pytest

import nflkit
from tests.helpers import start_python
from tests.helpers.distributed_cases import DISTRIBUTED_CASES, RECIPE_OVERRIDES


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("nodes")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher_arguments = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
    with ExitStack() as stack:
        log = stack.enter_context((output_directory / "log.txt").open("w"))
        nodes = [
            start_python(
                *launcher_arguments.split(),
                f"--node-rank={rank}",
                "-m",
                "tests.helpers.distributed_cases",
                cwd=output_directory,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            for rank in (0, 1)
        ]
        for node in nodes:
            stack.callback(node.terminate)
        for node in nodes:
            node.wait(timeout=500)
    return output_directory


@pytest.mark.parametrize("name", DISTRIBUTED_CASES)
def test_case_passes_on_both_nodes(output_directory, name):
    for rank in (0, 1):
        outcome = json.loads((output_directory / f"outcomes-{rank}.json").read_text()).get(name)
        assert outcome == "passed", outcome or (output_directory / "log.txt").read_text()


def test_only_one_process_writes_event_files(output_directory):
    for stage in (output_directory / "googlenet_vit").glob("*/"):
        writers = {file.name.split(".")[-2] for file in stage.glob("events.out.tfevents.*")}
        assert len(writers) == stage.is_dir()


@pytest.mark.parametrize(("name", "stage"), [("ed_vit", "ed"), ("ed_vs_gap", "main")])
def test_metrics_match_single_process_with_same_weights(output_directory, name, stage):
    actual = json.loads((output_directory / name / "result.json").read_text())["stages"][stage]
    overrides = {"model.lr": 0, "model.weights": output_directory / name / stage}
    expected = nflkit.fit(name, "alone", RECIPE_OVERRIDES[name] | overrides).results[stage]
    assert expected == pytest.approx(actual, rel=1e-3)


def test_sparse_certificate_matches_single_process(output_directory):
    expected = nflkit.fit("certify_table", "alone", RECIPE_OVERRIDES["certify_table"]).certificate
    assert nflkit.verify(output_directory / "certify_table", "sample") == expected


def test_subspace_certificate_from_two_nodes_verifies(output_directory):
    assert nflkit.verify(output_directory / "paper/certify_mlp", "sample").n > 100


@pytest.mark.parametrize(
    ("strategy", "message"), [("ddp_spawn", "Use ddp"), ("fsdp", "requires a GPU|Use DDP")]
)
def test_recipe_rejects_unsupported_strategy(recipe, strategy, message):
    with pytest.raises(nflkit.InputError, match=message):
        nflkit.fit(recipe, overrides={"trainer.strategy": strategy})

"""Each benchmark runs to completion at a tiny size, without downloads."""

import re
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from benchmarks import (
    certify,
    clip_shift,
    commands,
    common,
    compression_figure,
    finetuning,
    gpu,
    gpu_loops,
    independence,
    mixing,
    overhead,
    ppo,
    ppo_curves,
    regularizers,
    search,
    sequences,
    streaming,
    subspace,
    training,
    turns,
    validity,
)
from nflkit.config.recipe import Recipe
from tests.helpers.project_paths import FIXTURE_DIRECTORY
from tests.helpers.tiny_models import VOCABULARY, WORDS, save_bert, save_clip, save_language_model

RELEASED_RUNS = FIXTURE_DIRECTORY / "v0_1_0" / "runs"


@pytest.fixture
def read_rows(capsys):
    """Returns the cells of the printed Markdown tables, without their header rows."""

    def parse_output():
        tables = re.findall(r"^\| --- .*\n((?:\|.*\n)+)", capsys.readouterr().out, re.MULTILINE)
        return [
            [cell.strip() for cell in line.strip("|").split("|")]
            for table in tables
            for line in table.splitlines()
        ]

    return parse_output


def run_in_process(option, target, *arguments):
    """Replaces `measure_python_process`, whose interpreter startup would take most of these tests' time."""
    if target == "nflkit" and arguments != ("--help",):
        assert commands.run_cli(list(map(str, arguments))) == 0
    return 1.0, 1.0


def set_argv(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])


def override_recipes(monkeypatch, overrides):
    read_recipe = Recipe.read
    monkeypatch.setattr(
        Recipe,
        "read",
        lambda name, extra_overrides=None: read_recipe(name, overrides | (extra_overrides or {})),
    )


def parse_number(cell):
    return float(cell.rstrip("%×"))


def test_certify_reports_bounds(monkeypatch, read_rows):
    monkeypatch.setattr(certify, "ROW_COUNTS", (200,))
    monkeypatch.setattr(certify, "SUBSPACE_ROW_COUNT", 200)
    monkeypatch.setattr(certify, "SUBSPACE_FLAGS", [*certify.SUBSPACE_FLAGS, "--trainer.max_epochs=2"])
    monkeypatch.setattr(certify, "measure_python_process", run_in_process)
    certify.main()
    rows = read_rows()
    assert [row[:2] for row in rows] == [
        ["`nflkit certify --method compression`", "200"],
        ["`paper/certify_mlp`", "200"],
    ]
    assert all(0 < parse_number(row[-1]) <= 100 for row in rows)


def test_validity_reports_each_scenario(monkeypatch, read_rows):
    set_argv(monkeypatch, "--trials=2", "--methods", "certify_model")
    validity.main()
    assert [row[1:3] for row in read_rows()] == [[name, "2"] for name in validity.SCENARIOS]


def test_independence_reports_generators_and_data_sets(monkeypatch, read_rows):
    monkeypatch.setattr(independence, "ROW_COUNTS", (100,))
    monkeypatch.setattr(independence, "LARGE_SHAPE", (200, 4))
    set_argv(monkeypatch, "--trials=1", "--images")
    independence.main()
    assert {"Gaussian", "exact copies"} <= {row[0] for row in read_rows()}


def test_commands_reports_durations(monkeypatch, read_rows):
    for name, value in {
        "SCALES": (1,),
        "IMAGE_COUNT": 20,
        "ROW_COUNT": 200,
        "EPOCH_COUNT": 1,
        "TRIAL_COUNT": 1,
    }.items():
        monkeypatch.setattr(commands, name, value)
    monkeypatch.setattr(commands, "measure_python_process", run_in_process)
    commands.main()
    rows = read_rows()
    assert {"nflkit --help", "fit", "predict", "verify", "nflkit.select"} <= {row[0] for row in rows}
    assert all(parse_number(row[4]) > 0 for row in rows if row[0] in ("fit", "verify"))


def test_mixing_reports_both_procedures(monkeypatch, read_rows, image_directory):
    override_recipes(
        monkeypatch, {"data.path": "colours", "model.image_size": 32, "trainer.precision": "32-true"}
    )
    mixing.main()
    rows = read_rows()
    assert len(rows) == 2
    assert all(0 <= parse_number(row[3]) <= 1 for row in rows)


def test_regularizers_reports_every_method(monkeypatch, read_rows, image_directory):
    override_recipes(monkeypatch, {"trainer.max_epochs": 2})
    for name, value in {"TRAIN_SIZE": 12, "VAL_SIZE": 12, "TEST_SEEDS": (1, 2)}.items():
        monkeypatch.setattr(regularizers, name, value)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # the setting is process-wide
    regularizers.main("mlp", "colours", "results")
    rows = read_rows()
    assert [row[0] for row in rows[1:]] == list(regularizers.METHODS)
    assert all(parse_number(row[3]) > 0 for row in rows)


def test_finetuning_reports_throughput(monkeypatch, read_rows):
    monkeypatch.setattr(finetuning, "CLIP_NETWORK", "tiny")
    monkeypatch.setattr(finetuning, "CLIP_WEIGHTS", save_clip(Path("clip-weights")))
    monkeypatch.setattr(finetuning, "CLIP_IMAGE_SIZE", 16)
    monkeypatch.setattr(finetuning, "ENCODER", save_bert(Path("bert")))
    lines = [f"the film was very {WORDS[index % 2]},{index % 2}\n" for index in range(40)]
    Path("reviews.csv").write_text("review,label\n" + "".join(lines))
    set_argv(monkeypatch, "clip", "reviews.csv")
    finetuning.main()
    rows = read_rows()
    assert len(rows) == 4
    assert all(parse_number(row[1]) > 0 and parse_number(row[2]) > 0 for row in rows)


def test_clip_shift_writes_figure(monkeypatch, image_directory):
    weights = save_clip(Path("clip-weights"))
    small_overrides = {"model.network": "tiny", "model.pretrained": weights, "model.templates": ["{}"]}
    override_recipes(
        monkeypatch, small_overrides | {"data.image_size": 16, "data.num_workers": 0, "trainer.max_epochs": 1}
    )
    (image_directory / "test").rename(image_directory / "sketch")
    set_argv(monkeypatch, image_directory, "train", "curves.png")
    clip_shift.main()
    assert Image.open("curves.png").format == "PNG"


def test_compression_figure_writes_png(monkeypatch):
    table = RELEASED_RUNS / "table"
    images = RELEASED_RUNS / "scattering"
    set_argv(monkeypatch, "bits.png", "--tables", table, "--images", images, "--packed", images)
    compression_figure.main()
    assert Image.open("bits.png").format == "PNG"


def test_ppo_curves_reports_returns(monkeypatch, read_rows):
    override_recipes(monkeypatch, {"data.passes": 1, "data.rollout_steps": 32, "data.val_episodes": 2})
    set_argv(monkeypatch, "ppo_cartpole", "--rollouts=4", "--out=curves")
    ppo_curves.main()
    rows = read_rows()
    assert [row[0] for row in rows] == ["nflkit", "nflkit with ED", "stable-baselines3", "a random policy"]
    assert all(parse_number(row[2]) > 0 for row in rows)
    assert Image.open("curves/curves.png").format == "PNG"


def test_sequences_reports_speedups(monkeypatch, read_rows):
    config = transformers.GPT2Config(
        vocab_size=len(VOCABULARY), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    monkeypatch.setattr(sequences, "sequences_by_complexity", partial(sequences.sequences_by_complexity, 1))
    monkeypatch.setattr(sequences.RandomInitSampler, "estimate_batch_size", lambda self, length: 2)
    set_argv(monkeypatch, "--model", save_language_model("gpt2", config))
    sequences.main()
    rows = read_rows()
    assert len(rows) == 3
    assert all(parse_number(row[3]) > 0 for row in rows)


def test_training_reports_each_network(monkeypatch, read_rows, image_directory):
    override_recipes(monkeypatch, {"trainer.max_epochs": 1, "model.image_size": 32, "data.batch_size": 32})
    monkeypatch.setattr(training, "WORKER_COUNTS", {0})
    monkeypatch.setattr(training, "TRIAL_STEP_COUNT", 1)
    training.main(path="colours")
    assert [row[0] for row in read_rows()] == ["googlenet", "vit"]


def test_overhead_reports_step_durations(monkeypatch, read_rows):
    monkeypatch.setattr(common, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(overhead, "ROUND_COUNT", 1)
    monkeypatch.setattr(overhead, "NETWORKS", dict(list(overhead.NETWORKS.items())[:2]))
    overhead.main()
    rows = read_rows()
    assert len(rows) == 2
    assert all(parse_number(row[3]) > 0 for row in rows)


def test_subspace_reports_network_and_coding_rows(monkeypatch, read_rows):
    monkeypatch.setattr(common, "MEASUREMENT_SECONDS", 0)
    for name, value in {
        "NETWORKS": {"mlp": (4, 1, 8, 8)},
        "ROUND_COUNT": 1,
        "DIM": 20,
        "SYMBOL_COUNT": 100,
    }.items():
        monkeypatch.setattr(subspace, name, value)
    subspace.main()
    assert [row[0] for row in read_rows()] == ["mlp", "100"]


def test_ppo_reports_speed_ratios(monkeypatch, read_rows):
    small_overrides = {"data.num_envs": 2, "data.rollout_steps": 8, "data.batch_size": 16, "data.passes": 1}
    measure_recipe = ppo.measure_recipe
    monkeypatch.setattr(
        ppo,
        "measure_recipe",
        lambda recipe, overrides, _: measure_recipe(recipe, overrides | small_overrides, 1),
    )
    ppo.main()
    rows = read_rows()
    assert [row[0] for row in rows[:2]] == ["CartPole", "Pendulum"]
    assert all(parse_number(row[3]) > 0 for row in rows)


def test_streaming_reports_both_loaders(read_rows):
    streaming.main(image_count=4, batch_size=2, worker_count=0, seconds=0)
    rows = read_rows()
    assert len(rows) == 2
    assert all(parse_number(row[3]) > 0 for row in rows)


class SingleTurnConnection:
    """The parent's end of a loop's connection, which grants one turn."""

    def __init__(self):
        self.messages = []

    def send(self, message):
        self.messages.append(message)

    def recv(self):
        return 0 if len(self.messages) == 1 else None


def test_gpu_reports_each_workload(monkeypatch, read_rows):
    def measure_in_process(loops):
        seconds = {}
        for name, loop in loops.items():
            connection = SingleTurnConnection()
            loop(connection)
            seconds[name] = connection.messages[1]
        return seconds

    monkeypatch.setattr(gpu, "measure_step_seconds", measure_in_process)
    monkeypatch.setattr(gpu, "WORKER_COUNT", 0)
    monkeypatch.setattr(gpu_loops, "WARMUP_STEP_COUNT", 2)
    monkeypatch.setattr(gpu_loops, "PPO_PASS_COUNT", 4)
    workload = gpu_loops.Workload("vit_tiny_patch16_224", 16, {"depth": 1, "embed_dim": 12}, 4, 8)
    with torch.compiler.set_stance("force_eager"):
        gpu.main({"tiny": workload}, ppo_batch_size=8)
    rows = read_rows()
    assert [row[0] for row in rows[:2]] == ["tiny", "tiny, with ED"]
    assert all(parse_number(row[3]) > 0 for row in rows)


def sleep_in_steps(seconds, connection):
    clock = turns.TurnClock(connection, warmup_step_count=1)
    while clock.record_steps():
        time.sleep(seconds)


def test_turns_measures_loop_in_separate_process():
    seconds = turns.measure_step_seconds({"loop": partial(sleep_in_steps, 0.02)}, 0.01, round_count=2)
    assert seconds["loop"] >= 0.02


def test_search_reports_image_and_round_counts(read_rows):
    search.main(image_count=100, round_limit=1)
    assert read_rows()[0][1:3] == ["100", "1"]

import logging

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from nflkit.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

CLASS_COLORS = {"blue": (20, 20, 200), "green": (20, 200, 20), "red": (200, 20, 20)}

TINY_RECIPE = """\
data:
  class_path: nflkit.ImageData
  init_args: {path: colours, batch_size: 8}
trainer:
  accelerator: cpu
  max_epochs: 2
  log_every_n_steps: 1
  enable_progress_bar: false
model:
  class_path: nflkit.Classifier
  init_args:
    network: {class_path: tests.helpers.TinyNet}
    lr: 3e-2
"""

STAGES = """\
stages:
  small: {}
  large:
    model:
      init_args:
        network: {init_args: {width: 8}}
        image_size: 12
        normalization: [[0.4], [0.3]]
  mix:
    model:
      class_path: nflkit.LogitMixture
      init_args:
        members: {small: "${run}/small", large: "${run}/large"}
    callbacks: null
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Each test has its own working directory, and leaves logging as it found it."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    logging.getLogger("nflkit").handlers = []


@pytest.fixture
def image_directory(workspace):
    """Class directories of noisy 8×8 squares, which a few steps learn to tell apart."""
    noise = np.random.default_rng(0)
    for split, count in [("train", 20), ("test", 5)]:
        for name, color in CLASS_COLORS.items():
            (directory := workspace / "colours" / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = color + noise.integers(-20, 20, (8, 8, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return workspace / "colours"


@pytest.fixture
def recipe(workspace, image_directory):
    (workspace / "tiny.yaml").write_text(TINY_RECIPE)
    return workspace / "tiny.yaml"


@pytest.fixture
def staged_recipe(workspace, image_directory):
    (workspace / "staged.yaml").write_text(TINY_RECIPE + STAGES)
    return workspace / "staged.yaml"


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, check its status, and return what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture(scope="module")
def clip_weights(tmp_path_factory):
    """The weights file of the open_clip architecture `tiny`, which this fixture registers."""
    from tests.helpers.tiny_models import save_clip  # imported lazily, because open_clip is slow to import

    return save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def sketch_directory(image_directory):
    from tests.helpers.clip import write_sketches

    return write_sketches()

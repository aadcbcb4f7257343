from pathlib import Path

from tests.helpers import load_events, run_python

LIGHTNING_CLI_CONFIG = """\
model:
  class_path: nflkit.Classifier
  init_args: {network: mlp, num_classes: 3, input_shape: [3, 8, 8]}
data:
  class_path: nflkit.ImageData
  init_args: {path: colours, batch_size: 8}
trainer:
  accelerator: cpu
  max_epochs: 1
  log_every_n_steps: 1
  callbacks:
    - class_path: nflkit.EDRegularizer
      init_args: {weight: 0.5, start: 0}
"""


def test_script_without_main_guard_streams_images_and_certifies(image_directory):
    Path("script.py").write_text(
        "import nflkit\n"
        "from tests.helpers import create_quiet_trainer\n"
        "print('started')\n"
        "data = nflkit.ImageData('colours', batch_size=4, memory_gb=1e-9, num_workers=1)\n"
        "callbacks = [nflkit.SubspaceCompression(10), nflkit.PACBayesBound('untrained')]\n"
        "model = nflkit.Classifier('mlp', 3, data.input_shape)\n"
        "create_quiet_trainer(max_epochs=2, callbacks=callbacks).fit(model, data)\n"
    )
    process = run_python("script.py")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("started") == 1


def test_lightning_cli_config_instantiates_regularizer(image_directory):
    Path("config.yaml").write_text(LIGHTNING_CLI_CONFIG)
    Path("train.py").write_text("from lightning.pytorch.cli import LightningCLI\n\nLightningCLI()\n")
    process = run_python("train.py", "fit", "--config", "config.yaml")
    assert process.returncode == 0, process.stderr
    assert load_events("lightning_logs/version_0").Scalars("penalty/ed")[-1].value > 0

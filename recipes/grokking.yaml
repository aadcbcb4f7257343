# nflkit fit recipes/grokking.yaml [--data.train_fraction=0.4]
# A small transformer memorizes division mod 97 and much later generalizes, with its complexity over time.
seed_everything: 0
data:
  class_path: nflkit.ModularDivision
  init_args: {prime: 97, train_fraction: 0.3, batch_size: 512}
model:
  class_path: nflkit.Classifier
  init_args:
    network: {class_path: nflkit.OneLayerTransformer}
    lr: 3e-3
    weight_decay: 1
    warmup: 0.01
trainer:
  max_epochs: 2500
  check_val_every_n_epoch: 25
  log_every_n_steps: 50
  enable_progress_bar: false
callbacks:
  monitor: {class_path: nflkit.EDMonitor, init_args: {num_paths: 256, every_n_epochs: 25}}
  sharpness: {class_path: nflkit.SharpnessMonitor, init_args: {every_n_epochs: 25}}

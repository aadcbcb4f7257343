# nflkit fit recipes/ed_vs_gap.yaml [--data.path=FOLDER]
# Train 27 MLPs, and see how well Effective Degree, sharpness and weight norm follow the generalization gap.
seed_everything: 0
data:
  class_path: nflkit.ImageData
  init_args: {path: sample, max_size: 32, val_fraction: 0}
model:
  class_path: nflkit.Classifier
  init_args: {network: mlp}
trainer:
  max_epochs: 20
  log_every_n_steps: 50
callbacks:  # both measure once, after the last epoch
  monitor:
    class_path: nflkit.EDMonitor
    init_args: {num_paths: 400, num_nodes: 100, max_degree: 40, every_n_epochs: 1000}
  sharpness:
    class_path: nflkit.SharpnessMonitor
    init_args: {sharpness_batches: 32, every_n_epochs: 1000}
sweep:
  model.lr: [3e-4, 1e-3, 3e-3]
  model.weight_decay: [0, 0.3, 3]
  data.batch_size: [64, 128, 256]

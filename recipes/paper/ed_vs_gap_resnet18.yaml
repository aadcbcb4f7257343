# nflkit fit recipes/paper/ed_vs_gap_resnet18.yaml
# 27 ResNet-18s on CIFAR-10, with their complexity against the generalization gap (Zhang et al. 2026).
#
# The published summaries give the pool's size and the measurement, but not the grid, so that is ours.
extends: ed_vs_gap
data:
  init_args: {path: cifar10, augment: [crop, flip]}
model:
  init_args: {network: resnet18, optimizer: sgd}
trainer:
  max_epochs: 200
  precision: auto
callbacks:
  monitor: {init_args: {num_nodes: 200}}
sweep:
  model.lr: [0.01, 0.03, 0.1]
  model.weight_decay: [0, 1e-4, 5e-4]
  data.batch_size: [128, 256, 512]

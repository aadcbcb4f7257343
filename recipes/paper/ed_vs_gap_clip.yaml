# nflkit fit recipes/paper/ed_vs_gap_clip.yaml [--data.path=FOLDER]
# 27 fine-tuned CLIP ViT-B/32s on ImageNet, with their complexity against the gap (Zhang et al. 2026).
#
# The published summaries give the pool's size and the measurement, but not the grid, so that is ours.
extends: paper/clip_b32_imagenet
data:
  init_args: {shifts: null}
model:
  init_args: {alphas: []}
callbacks:
  ed: null
  monitor:
    class_path: nflkit.EDMonitor
    init_args: {num_paths: 400, num_nodes: 200, max_degree: 40, every_n_epochs: 1000}
  sharpness:
    class_path: nflkit.SharpnessMonitor
    init_args: {every_n_epochs: 1000}
sweep:
  model.lr: [3e-6, 1e-5, 3e-5]
  model.weight_decay: [0, 0.1, 0.3]
  trainer.max_epochs: [2, 5, 10]

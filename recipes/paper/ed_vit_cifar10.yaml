# nflkit fit recipes/paper/ed_vit_cifar10.yaml
# ViT-Tiny on CIFAR-10 without and with ED, in the cheap setting of Zhang et al. (2026).
#
# The network, the data, the nodes and the paths are the paper's. The published summaries of it give
# no schedule and no weight, so those are usual values for this network, and not tuned.
extends: ed_vit

data:
  init_args:
    path: cifar10
    augment: [crop, flip]

model:
  init_args:
    network_args: {patch_size: 4, embed_dim: 192, depth: 12, num_heads: 3, mlp_ratio: 4}
    lr: 1e-3
    warmup: 0.05

trainer:
  max_epochs: 300

stages:
  ed:
    callbacks:
      ed:
        init_args: {weight: 0.8, path: linear, num_paths: 0.5, num_nodes: 4, max_degree: 3, start: 0, ramp: 0.3}

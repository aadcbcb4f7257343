# nflkit fit recipes/ed_vit.yaml [--data.path=FOLDER]
# Train a small ViT without and with the Effective Degree penalty, and watch its degree.
seed_everything: 0

data:
  class_path: nflkit.ImageData
  init_args:
    path: sample
    batch_size: 128
    max_size: 32

model:
  class_path: nflkit.Classifier
  init_args:
    network: vit_tiny_patch16_224
    network_args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2, mlp_ratio: 2}
    image_size: 32
    lr: 3e-3

trainer:
  max_epochs: 40
  precision: auto

callbacks:
  monitor:
    class_path: nflkit.EDMonitor
    init_args: {every_n_epochs: 2}

stages:
  plain: {}
  ed:
    callbacks:
      ed: {class_path: nflkit.EDRegularizer}

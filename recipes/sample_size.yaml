# nflkit fit recipes/sample_size.yaml [--data.path=FOLDER] [--sweep.data.train_size='[100,1000,6000]']
# One learner for every sample size: a linear model, a ViT and their mixture, against training-set size.
extends: googlenet_vit
data:
  init_args: {augment: [], val_fraction: 0.2}
trainer:
  precision: 32-true  # `auto` could choose differently for each size
stages:
  googlenet: null
  linear:
    model:
      class_path: nflkit.Classifier
      init_args: {network: mlp, network_args: {depth: 0}, lr: 3e-3}
    trainer: &steps
      {max_epochs: -1, max_steps: 1200, check_val_every_n_epoch: null, val_check_interval: 1200, enable_checkpointing: false}
  vit:
    model:
      init_args:
        network_args: {embed_dim: 64, depth: 3, num_heads: 2}
        lr: 3e-3
    trainer: *steps
  mix:
    model:
      init_args:
        members: {googlenet: null, linear: "${run}/linear", vit: "${run}/vit"}
sweep:
  data.train_size: [100, 300, 1000, 6000]

# nflkit fit recipes/paper/certify_mlp.yaml [--data.path=FILE --data.target=COLUMN]
# Certify an MLP on a balanced table, and compress its labels (appendix D of Goldblum et al. 2024).
#
# They also try dim 250, 500 and 2000.
extends: paper/certify_convnet

data:
  class_path: nflkit.TableData
  init_args:
    path: sample
    balance: true
    batch_size: 512
    val_fraction: 0

model:
  init_args:
    network: mlp
    optimizer: adamw
    lr: 3e-4

callbacks:
  compression:
    init_args: {dim: 1000}

# nflkit fit recipes/paper/bert_rte.yaml [--data.path=FOLDER]
# BERT-base on RTE with Effective Degree (Zhang et al. 2026: 70.28% without it, 71.12% with it).
#
# The schedule is the usual one for BERT, and the penalty is at the paper's cheap setting.
extends: bert_glue

data:
  init_args:
    batch_size: 32

model:
  init_args:
    network: google-bert/bert-base-uncased
    lr: 2e-5

trainer:
  max_epochs: 5
  precision: auto

callbacks:
  ed:
    init_args: {weight: 0.8, path: linear, num_paths: 0.5, start: 0}

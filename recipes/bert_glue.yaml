# nflkit fit recipes/bert_glue.yaml [--data.path=TASK_OR_FOLDER_OR_TABLE]
# Fine-tune a six-layer BERT on GLUE's RTE with Effective Degree. Needs the [text] extra.
#
# --callbacks.ed=null leaves the penalty out, which did no worse on RTE (see docs/results.md). The encoder is a
# MiniLM that was trained to match queries with passages, which suits pairs.
seed_everything: 0

data:
  class_path: nflkit.TextData
  init_args:
    path: rte
    batch_size: 16
    val_fraction: 0

model:
  class_path: nflkit.TextClassifier
  init_args:
    network: cross-encoder/ms-marco-MiniLM-L6-v2
    lr: 1e-4

trainer:
  max_epochs: 2
  gradient_clip_val: 1

callbacks:
  ed:
    class_path: nflkit.EDRegularizer

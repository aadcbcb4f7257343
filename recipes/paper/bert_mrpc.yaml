# nflkit fit recipes/paper/bert_mrpc.yaml [--data.path=FOLDER]
# BERT-base on MRPC with Effective Degree.
extends: paper/bert_rte

data:
  init_args:
    path: mrpc

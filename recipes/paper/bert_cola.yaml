# nflkit fit recipes/paper/bert_cola.yaml [--data.path=FOLDER]
# BERT-base on CoLA with Effective Degree.
extends: paper/bert_rte

data:
  init_args:
    path: cola

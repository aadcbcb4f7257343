# nflkit fit recipes/paper/certify_table_convnet.yaml [--data.path=FILE --data.target=COLUMN]
# Certify the convnet on a balanced table packed into images (section 4.2 of Goldblum et al. 2024).
extends: paper/certify_mlp

model:
  init_args:
    network: convnet

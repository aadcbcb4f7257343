# nflkit fit recipes/certify_table.yaml [--data.path=FILE --data.target=COLUMN]
# Certify a sparse linear layer on thresholds and interactions. `nflkit certify` runs this for tables.
extends: certify_images

data:
  class_path: nflkit.TableData
  init_args:
    path: sample
    batch_size: 1024
    val_fraction: 0
    test_fraction: 0

model:
  init_args:
    network: thresholds

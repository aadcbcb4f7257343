# nflkit fit recipes/certify_images.yaml [--data.path=FOLDER]
# Certify a sparse linear layer on fixed scattering features. `nflkit certify` runs this for images.
seed_everything: 0

data:
  class_path: nflkit.ImageData
  init_args:
    path: sample
    batch_size: 256
    max_size: 32
    val_fraction: 0
    test_fraction: 0

model:
  class_path: nflkit.Classifier
  init_args:
    network: scattering

trainer:
  max_epochs: 0 # the search takes the place of training
  devices: 1

callbacks:
  compression:
    class_path: nflkit.SparseCompression
  bound:
    class_path: nflkit.PACBayesBound
    init_args: {prior: untrained, compress_labels: true}

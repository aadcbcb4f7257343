# nflkit fit recipes/paper/certify_convnet.yaml [--data.path=FOLDER]
# Certify the nine-layer convnet, with the settings of appendix D of Goldblum et al. (2024).
#
# They also try dim 3000 and 5000. The message holds the dim, so keeping the best of several is sound.
seed_everything: 0

data:
  class_path: nflkit.ImageData
  init_args:
    path: fashion-mnist
    batch_size: 50
    max_size: 32
    val_fraction: 0

model:
  class_path: nflkit.Classifier
  init_args:
    network: convnet
    optimizer: sgd
    lr: 0.1
    weight_decay: 0
    warmup: 0

trainer:
  max_epochs: 100
  precision: auto

callbacks:
  compression:
    class_path: nflkit.SubspaceCompression
    init_args: {dim: 2000, projector: kronecker_film, gain: unit-columns, levels: 7, quantized_share: 0.2}
  bound:
    class_path: nflkit.PACBayesBound
    init_args: {prior: untrained, compress_labels: true}

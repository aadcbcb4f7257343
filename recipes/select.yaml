# nflkit fit recipes/select.yaml [--data.path=FOLDER] [--sweep.data.fold='[0,1,2]']
# Choose among 8 networks by forward validation, with a guarantee. Sweep data.fold to cross-validate.
seed_everything: 0
data:
  class_path: nflkit.ImageData
  init_args: {path: sample, max_size: 32, val_fraction: 0, folds: 3}
model:
  class_path: nflkit.Classifier
  init_args: {network: mlp}
trainer:
  max_epochs: 10
sweep:
  model.network_args.depth: [0, 1, 2, 4]
  model.lr: [3e-4, 3e-3]

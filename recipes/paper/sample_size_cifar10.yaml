# nflkit fit recipes/paper/sample_size_cifar10.yaml
# GoogLeNet, ViT-B/16 and their mixture on growing parts of CIFAR-10 (after Figure 4 of Goldblum et al. 2024).
#
# Their figure compares whole data sets: see paper/googlenet_vit_cifar10, _cifar100 and _imagenet.
extends: paper/googlenet_vit_cifar10
sweep:
  data.train_size: [500, 1500, 5000, 15000, 50000]

# nflkit fit recipes/paper/googlenet_swin_cifar100.yaml
# GoogLeNet + Swin-B on CIFAR-100, as in Table 2 of Goldblum et al. (2024).
extends: paper/googlenet_swin_cifar10

data:
  init_args:
    path: cifar100

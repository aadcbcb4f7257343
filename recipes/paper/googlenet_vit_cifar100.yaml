# nflkit fit recipes/paper/googlenet_vit_cifar100.yaml
# GoogLeNet + ViT-B/16 on CIFAR-100, as in Table 2 of Goldblum et al. (2024).
extends: paper/googlenet_vit_cifar10

data:
  init_args:
    path: cifar100

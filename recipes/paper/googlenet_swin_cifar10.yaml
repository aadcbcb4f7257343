# nflkit fit recipes/paper/googlenet_swin_cifar10.yaml
# GoogLeNet + Swin-B on CIFAR-10, as in Table 2 of Goldblum et al. (2024).
extends: paper/googlenet_vit_cifar10

stages:
  vit: null

  swin:
    model:
      class_path: nflkit.Classifier
      init_args: {network: swin_b, image_size: 224, optimizer: sgd, lr: 0.1, warmup: 0, weight_decay: 5e-4}
    trainer:
      max_epochs: 200

  mix:
    model:
      init_args:
        members: {vit: null, swin: "${run}/swin"}

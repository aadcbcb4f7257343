# nflkit fit recipes/paper/googlenet_vit_cifar10.yaml
# GoogLeNet + ViT-B/16 on CIFAR-10, as in Table 2 of Goldblum et al. (2024).
extends: googlenet_vit

data:
  init_args:
    path: cifar10
    val_fraction: 0

stages:
  googlenet:
    model:
      # The paper gives no weight decay for the members; 5e-4 is usual with these settings.
      init_args: &training {image_size: 224, optimizer: sgd, lr: 0.1, warmup: 0, weight_decay: 5e-4}
    trainer:
      max_epochs: 200

  vit:
    model:
      init_args:
        <<: *training
        network: vit_b_16
        network_args: null
    trainer:
      max_epochs: 200

  mix:
    model:
      init_args:
        procedure: paper
        simplicity: 5e-6  # a weight decay of 1e-5 is the gradient of half that times c²
        lr: 0.1
    trainer:
      max_epochs: 10

# nflkit fit recipes/paper/googlenet_vit_imagenet.yaml [--data.path=IMAGENET_FOLDER]
# torchvision's GoogLeNet + ViT-B/16 on ImageNet, as in Table 2 of Goldblum et al. (2024).
extends: paper/googlenet_vit_cifar10

data:
  init_args:
    path: imagenet
    max_size: 224
    augment: [resized_crop, flip]

stages:
  googlenet: &published
    model:
      init_args: {pretrained: true}
    trainer:
      max_epochs: 0
  vit: *published

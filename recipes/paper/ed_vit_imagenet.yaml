# nflkit fit recipes/paper/ed_vit_imagenet.yaml [--data.path=IMAGENET_FOLDER]
# ViT-S/16 on ImageNet without and with ED, in the cheap setting of Zhang et al. (2026).
#
# The schedule is the usual 90 epochs at 1,024 images a step: divide the accumulation by your number of GPUs.
extends: paper/ed_vit_cifar10

data:
  init_args:
    path: imagenet
    batch_size: 128
    max_size: 224
    augment: [resized_crop, flip]
    val_fraction: 0.01

model:
  init_args:
    network: vit_small_patch16_224
    network_args: null
    image_size: 224
    weight_decay: 0.1
    warmup: 0.09

trainer:
  max_epochs: 90
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0

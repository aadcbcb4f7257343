# nflkit fit recipes/paper/clip_b32_imagenet.yaml [--data.path=FOLDER --data.shifts.v2=FOLDER ...]
# CLIP ViT-B/32 on ImageNet and its five shifts, with Effective Degree (Zhang et al. 2026).
#
# They report 76.20% and a mean of 44.04% without it, and 77.14% and 45.31% with it. The schedule is that of
# WiSE-FT (Wortsman et al. 2022), for a batch of 512 in all.
#
# Each shift is a folder of class folders, named by WordNet id as in ImageNet, or 0 to 999 as in ImageNetV2.
# For ObjectNet, name the 113 classes that it shares with ImageNet that way, and leave the others out.
extends: clip_finetune

data:
  init_args:
    path: imagenet
    batch_size: 512
    augment: [resized_crop]
    train_size: null
    val_fraction: 0.02
    shifts:
      v2: imagenet-v2
      renditions: imagenet-r
      sketch: imagenet-sketch
      adversarial: imagenet-a
      objectnet: objectnet

model:
  init_args:
    tune: full
    templates: imagenet
    lr: 3e-5
    head_lr: null
    warmup: 0.02
    alphas: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]

trainer:
  max_epochs: 10
  precision: auto
  gradient_clip_val: 1

callbacks:
  ed:
    init_args: {weight: 0.8, path: linear, num_paths: 0.5, start: 0}

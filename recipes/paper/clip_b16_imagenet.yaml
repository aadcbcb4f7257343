# nflkit fit recipes/paper/clip_b16_imagenet.yaml [--data.path=FOLDER --data.shifts.v2=FOLDER ...]
# CLIP ViT-B/16 on ImageNet and its five shifts, with Effective Degree (Zhang et al. 2026).
#
# They report 81.35% and a mean of 53.69% without it, and 82.19% and 55.29% with it.
extends: paper/clip_b32_imagenet

data:
  init_args:
    batch_size: 128

model:
  init_args:
    network: ViT-B-16-quickgelu

trainer:
  accumulate_grad_batches: 4

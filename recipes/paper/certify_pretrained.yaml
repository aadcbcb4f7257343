# nflkit fit recipes/paper/certify_pretrained.yaml [--data.path=FOLDER]
# Certify CIFAR-10 with a pretrained prior, as Lotfi et al. (2022) do: here, DINOv2's ViT-S/14.
#
# It was trained without labels on LVD-142M, 142 million images from the web and from public data sets.
# The certificate holds only if your images were not among them.
extends: certify_images

data:
  init_args:
    path: cifar10
    batch_size: 32
    max_size: 126

model:
  init_args:
    network: vit_small_patch14_dinov2.lvd142m
    pretrained: true
    image_size: 126
    interpolation: bicubic

trainer:
  limit_test_batches: 0 # the certificate has the test error, and a second pass takes minutes

callbacks:
  bound:
    init_args: {prior: other-data}

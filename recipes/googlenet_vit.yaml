# nflkit fit recipes/googlenet_vit.yaml [--data.path=FOLDER]
# Train GoogLeNet and a small ViT, then mix their logits with a preference for GoogLeNet.
seed_everything: 0

data:
  class_path: nflkit.ImageData
  init_args:
    path: sample  # 8,000 Fashion-MNIST images that come with nflkit
    batch_size: 128
    max_size: 32
    augment: [crop, flip]

trainer:
  precision: auto

stages:
  googlenet:
    model:
      class_path: nflkit.Classifier
      init_args:
        network: googlenet
        lr: 2e-3
    trainer:
      max_epochs: 6

  vit:
    model:
      class_path: nflkit.Classifier
      init_args:
        network: vit_tiny_patch16_224
        network_args: {patch_size: 8, embed_dim: 96, depth: 4, mlp_ratio: 2}
        image_size: 32
        lr: 2e-3
    trainer:
      max_epochs: 16

  mix:
    model:
      class_path: nflkit.LogitMixture
      init_args:
        members:  # the simplest first
          googlenet: ${run}/googlenet
          vit: ${run}/vit
    trainer:
      max_epochs: 1
    callbacks: null  # callbacks added for all stages are meant for the members

# nflkit fit recipes/googlenet_swin.yaml [--data.path=FOLDER]
# The same as googlenet_vit, with a small Swin Transformer as the second member.
extends: googlenet_vit

stages:
  vit: null

  swin:
    model:
      class_path: nflkit.Classifier
      init_args:
        network: swin_tiny_patch4_window7_224
        network_args: {embed_dim: 48, depths: [2, 2], num_heads: [2, 4], window_size: 4, mlp_ratio: 2}
        image_size: 32
        lr: 2e-3
    trainer:
      max_epochs: 12

  mix:
    model:
      init_args:
        members:
          vit: null
          swin: ${run}/swin

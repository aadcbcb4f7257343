# nflkit fit recipes/clip_finetune.yaml [--data.path=FOLDER --data.shifts.NAME=FOLDER]
# Fine-tune the last blocks of CLIP ViT-B/32 with Effective Degree. Needs the [clip] extra.
#
# --callbacks.ed=null leaves the penalty out.
seed_everything: 0

data:
  class_path: nflkit.ShiftedImageData
  init_args:
    path: sample
    batch_size: 32
    train_size: 2000 # at most

model:
  class_path: nflkit.CLIPFinetuner
  init_args:
    network: ViT-B-32-quickgelu
    pretrained: openai
    tune: 2
    lr: 1e-4
    head_lr: 3e-3

trainer:
  max_epochs: 3

callbacks:
  ed:
    class_path: nflkit.EDRegularizer

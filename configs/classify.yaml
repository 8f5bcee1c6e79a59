# Labels for texts or pairs: bert-engine finetune classify model.init_from=NAME data.train=reviews.csv
task:
  name: classify
data:
  text_column: text
  label_column: label  # a name or an integer, several of them, or a number
engine:
  precision: auto
  optimizer:
    name: adamw
    lr: 1e-4
    betas: [0.9, 0.999]
    eps: 1e-8
    weight_decay: 0.01
    groups: [{match: "classifier.*", lr_factor: 10}]  # it starts from nothing
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  epochs: 3
  batch_size: 32
  micro_batch_size: 32
  valid_every: epoch
  checkpoint_every: 2000
  keep_checkpoints: 1

# Goes on pretraining a model on your own text: bert-engine pretrain continue data.train=corpus/
model:
  init_from: google-bert/bert-base-uncased  # a model of any family, by name or folder, or an earlier run
data:
  mask_ratio: 0.15  # seq_length is 512, or the model's longest if that is less
engine:
  precision: auto
  optimizer: {name: adamw, lr: 5e-5, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.06}
  gradient_clipping: 1.0
train:
  epochs: 3
  batch_size: 32
  micro_batch_size: 16
  valid_every: 250
  checkpoint_every: 250
output: runs/continue

# A tag for each word: bert-engine finetune tag model.init_from=NAME data.train=train.conll
task:
  name: tag
engine:
  precision: auto
  optimizer: {name: adamw, lr: 1e-4, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  epochs: 5
  batch_size: 16
  micro_batch_size: 32
  valid_every: epoch
  checkpoint_every: 2000
  keep_checkpoints: 1

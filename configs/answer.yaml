# The span of a text that answers a question: bert-engine finetune answer model.init_from=NAME data.train=train-v2.0.json
task:
  name: answer
data:
  seq_length: 384
engine:
  precision: auto
  optimizer: {name: adamw, lr: 5e-5, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  epochs: 2
  batch_size: 32
  micro_batch_size: 32
  valid_every: epoch
  checkpoint_every: 2000
  keep_checkpoints: 1

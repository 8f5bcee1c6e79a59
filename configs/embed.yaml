# Embeddings from pairs: bert-engine finetune embed model.init_from=NAME data.train=pairs.jsonl
task:
  name: embed
  scale: 20
engine:
  precision: auto
  optimizer: {name: adamw, lr: 5e-5, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  epochs: 3
  batch_size: 64  # a pair's negatives are the rest of its batch
  micro_batch_size: 256  # a larger batch takes two passes, and has the same gradient
  valid_every: epoch
  checkpoint_every: 2000
  keep_checkpoints: 1

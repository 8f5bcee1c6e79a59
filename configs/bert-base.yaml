# BERT-base from nothing: bert-engine pretrain bert-base data.train=corpus/
# It trains a vocabulary first. For BERT's own, add data.tokenizer=google-bert/bert-base-uncased.
model:
  hidden_size: 768
  heads: 12
  num_hidden_layers: 12
  max_position_embeddings: 512
  position_init: sinusoidal
data:
  seq_length: 512
  mask_ratio: 0.15
engine:
  precision: auto
  optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  steps: 100_000
  batch_size: 256
  micro_batch_size: 32
  valid_every: 1000
  checkpoint_every: 1000
output: runs/bert-base

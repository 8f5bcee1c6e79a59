# A small model and its vocabulary, trained on the help texts that come with Python. It needs no download and no GPU.
model:
  hidden_size: 128
  heads: 2
  num_hidden_layers: 2
  max_position_embeddings: 32
  position_init: sinusoidal
data:
  train: pydoc_data.topics
  vocab_size: 2048
  seq_length: 32
engine:
  optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
train:
  steps: 1000
  batch_size: 64
  micro_batch_size: 64
  log_every: 50
  valid_every: 200
  checkpoint_every: 200
output: runs/quickstart

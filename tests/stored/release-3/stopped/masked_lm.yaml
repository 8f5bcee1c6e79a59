output: masked_lm
task:
  name: masked_lm
model:
  hidden_size: 8
  heads: 2
  num_hidden_layers: 1
  max_position_embeddings: 16
data:
  train: data/text.txt
  vocab_size: 70
  seq_length: 16
engine:
  device: cpu
  optimizer:
    lr: 0.02
  schedule:
    name: wsd
train:
  steps: 6
  batch_size: 8
  log_every: 1
  valid_every: 2
  checkpoint_every: 3
  keep_checkpoints: 1

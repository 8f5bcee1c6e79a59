output: answer
task:
  name: answer
model:
  init_from: source
data:
  train: data/questions.jsonl
engine:
  device: cpu
  optimizer:
    lr: 0.02
train:
  steps: 6
  batch_size: 8
  log_every: 1
  valid_every: 2
  checkpoint_every: 3
  keep_checkpoints: 1

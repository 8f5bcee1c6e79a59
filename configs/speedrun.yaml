# The fewest seconds to a good small model: bert-engine pretrain speedrun data.train=corpus/
task:
  decoder_bias: frequencies
model:
  family: modernbert
  hidden_size: 512
  heads: 8
  intermediate_size: 768
  num_hidden_layers: 6
  max_position_embeddings: 128
data:
  seq_length: 128
  mask_ratio: 0.3
  valid_mask_ratio: 0.15
engine:
  optimizer: {name: muon, lr: 4e-3, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.05}
train:
  steps: 2000
  batch_size: 128
  log_every: 50
  valid_every: 500
  checkpoint_every: 5000
output: runs/speedrun

# The fewest seconds to a good small model: bert-engine pretrain speedrun data.train=corpus/
task:
  decoder_bias: frequencies
model:
  family: modernbert
  hidden_size: 256
  heads: 4
  intermediate_size: 768
  num_hidden_layers: 4
  window: 8
  max_position_embeddings: 128
data:
  seq_length: 128
  mask_ratio: 0.3
  valid_mask_ratio: 0.15
engine:
  optimizer:
    name: muon
    lr: 6e-3
    momentum: 0.9
    betas: [0.9, 0.98]
    eps: 1e-6
    weight_decay: 0.1
  schedule: {name: wsd, warmup_ratio: 0.05, decay_ratio: 0.6}
train:
  steps: 1560
  batch_size: 128
  log_every: 50
  valid_every: 500
  checkpoint_every: 5000
output: runs/speedrun

# The fewest seconds to a good small model: bert-engine pretrain speedrun data.train=corpus/
task:
  decoder_bias: frequencies
model:
  family: modernbert
  hidden_size: 384
  heads: 6
  intermediate_size: 1024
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
    lr: 4e-3
    betas: [0.9, 0.98]
    eps: 1e-8
    weight_decay: 0.1
    groups: [{match: words, lr: 1.2e-2}]
  schedule: {name: wsd, warmup_ratio: 0.05, decay_ratio: 0.6}
train:
  steps: 1400
  batch_size: 128
  log_every: 50
  valid_every: 500
  checkpoint_every: 5000
output: runs/speedrun

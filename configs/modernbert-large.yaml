# ModernBERT-large from nothing: bert-engine pretrain modernbert-large data.train=corpus/
# It trains a vocabulary first. For ModernBERT's own, add data.tokenizer=answerdotai/ModernBERT-base.
model:
  family: modernbert
  hidden_size: 1024
  heads: 16
  intermediate_size: 2624
  num_hidden_layers: 28
data:
  vocab_type: bpe
  vocab_size: 50368
  seq_length: 1024
  mask_ratio: 0.3
  valid_mask_ratio: 0.15
engine:
  precision: auto
  optimizer: {name: muon, lr: 1.25e-3, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.1}
  schedule: {name: wsd, warmup_ratio: 0.05, decay_ratio: 0.6}
  gradient_clipping: 1.0
train:
  steps: 100_000
  batch_size_per_device: 32
  valid_every: 1000
  checkpoint_every: 1000
output: runs/modernbert-large

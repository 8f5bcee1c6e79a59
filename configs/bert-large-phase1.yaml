# The first phase of the large-batch BERT-large recipe, at length 128. bert-large-phase2 goes on from its output.
# torchrun --nproc-per-node 8 -m bert_engine pretrain bert-large-phase1 data.train=corpus/
model:
  hidden_size: 1024
  heads: 16
  num_hidden_layers: 24
  max_position_embeddings: 512
  position_init: sinusoidal
  next_sentence: true
data:
  seq_length: 128
  mask_ratio: 0.15
  cache: runs/bert-large-cache
engine:
  precision: fp16
  optimizer:
    name: lamb
    lr: 11e-3
    betas: [0.9, 0.999]
    eps: 1e-6
    weight_decay: 0.01
    bias_correction: false
    trust_ratio: [0.01, 0.3]
  schedule: {name: linear, warmup_ratio: 0.06}
  gradient_clipping: 1.0
train:
  steps: 7500
  batch_size: 65_536
  micro_batch_size: 128
  log_every: 1
  valid_every: 100
  checkpoint_every: 50
output: runs/bert-large-phase1

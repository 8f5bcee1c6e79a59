# The second phase of the large-batch BERT-large recipe, at length 512, on the token store of bert-large-phase1.
# torchrun --nproc-per-node 8 -m bert_engine pretrain bert-large-phase2 data.train=corpus/
model:
  init_from: runs/bert-large-phase1
  next_sentence: true
data:
  seq_length: 512
  mask_ratio: 0.15
  cache: runs/bert-large-cache
engine:
  seed: 1
  precision: fp16
  optimizer:
    name: lamb
    lr: 2e-3
    betas: [0.9, 0.999]
    eps: 1e-6
    weight_decay: 0.01
    bias_correction: false
    trust_ratio: [0.01, 0.3]
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  steps: 1600
  batch_size: 32_768
  micro_batch_size: 32
  log_every: 1
  valid_every: 50
  checkpoint_every: 25
output: runs/bert-large-phase2

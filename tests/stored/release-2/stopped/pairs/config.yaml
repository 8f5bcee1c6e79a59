task:
  name: classify
  kind: auto
  labels: null
  separator: null
  threshold: 0.5
model:
  family: bert
  hidden_size: 8
  heads: 2
  intermediate_size: 8
  num_hidden_layers: 1
  max_position_embeddings: 40
  activation: gelu
  pre_layer_norm: false
  layer_norm_eps: 1.0e-12
  initializer_range: 0.02
  attn_dropout_ratio: 0.0
  hidden_dropout_ratio: 0.0
  position_init: sinusoidal
  next_sentence: false
  window: null
  global_every: null
  rotary_theta: null
  local_rotary_theta: null
  init_from: source
  lora: null
data:
  train:
  - data/pairs.jsonl
  valid: null
  weights: null
  text_column: text
  pair_column: second
  label_column: label
  documents: auto
  quoting: auto
  tokenizer: null
  vocab_size: 30522
  vocab_type: uncased
  seq_length: 40
  mask_ratio: 0.15
  valid_mask_ratio: null
  whole_word_mask: false
  cache: null
engine:
  seed: 0
  device: cpu
  precision: fp32
  optimizer:
    name: adamw
    lr: 0.02
    betas:
    - 0.9
    - 0.98
    eps: 1.0e-06
    weight_decay: 0.01
    bias_correction: true
    momentum: 0.95
    layer_decay: 1.0
    groups: []
    trust_ratio: null
  schedule:
    name: linear
    warmup_ratio: 0.1
    warmup_steps: null
    decay_ratio: 0.2
    final_ratio: 0.0
  gradient_clipping: 1.0
  peer_timeout: 1800.0
  gradient_checkpointing: false
  gelu_checkpoint: false
  normalize_invertible: false
  attn_dropout_checkpoint: false
  stochastic_mode: false
  test_gemm: false
train:
  steps: 6
  epochs: null
  batch_size: 8
  micro_batch_size: 32
  cuda_graph: false
  log_every: 1
  valid_every: 2
  checkpoint_every: 3
  keep_checkpoints: 1
  keep_best: true
  report_to: []
output: pairs

# A reranker from pairs with negatives: bert-engine finetune rerank model.init_from=NAME data.train=mined.jsonl
task:
  name: rerank
engine:
  precision: auto
  optimizer: {name: adamw, lr: 2e-5, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01}
  schedule: {name: linear, warmup_ratio: 0.1}
  gradient_clipping: 1.0
train:
  epochs: 2
  batch_size: 16  # rows: a query with its documents, or one labelled pair
  micro_batch_size: 16
  valid_every: epoch
  checkpoint_every: 2000
  keep_checkpoints: 1

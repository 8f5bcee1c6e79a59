output: run
model: {hidden_size: 4, heads: 1, num_hidden_layers: 1, max_position_embeddings: 16}
data: {train: text, vocab_size: 80, seq_length: 16}
engine: {device: cpu, optimizer: {lr: 3e-2}}
train: {steps: 5, batch_size: 8, log_every: 1, valid_every: 5, checkpoint_every: 2}

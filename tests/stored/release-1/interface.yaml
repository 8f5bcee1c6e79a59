# What release 1 offered and the docs show, which test_release_1.py holds the product to.

names:
  - Activation.ReLU
  - Activation.GeLU
  - Activation.GeLUTanh
  - Activation.SiLU
  - Activation.LeakyReLU
  - Activation.SquaredReLU
  - Activation.StarReLU
  - Activation.SmeLU
  - Engine(module, config=None)
  - Engine.backward(self, loss, weight=1)
  - Engine.step(self)
  - Engine.save_checkpoint(self, folder, notes=None)
  - Engine.load_checkpoint(self, folder)
  - Engine.accumulate(self, loss_of, *inputs, last, graph=None)
  - Engine.update(self)
  - Engine.abandon_step(self)
  - Engine.evaluating(self)
  - FusedDense(in_features, out_features, bias=True)
  - FusedDense.forward(self, input)
  - FusedDenseGeluDense(in_features, intermediate_features, out_features, bias=True, *, approximate='tanh')
  - FusedDenseGeluDense.forward(self, input)
  - FusedLinear(in_features, out_features, bias=False, activation=None)
  - FusedLinear.forward(self, x)
  - TransformerConfig(*, hidden_size, heads, intermediate_size=None, attn_dropout_ratio=0.1, hidden_dropout_ratio=0.1, layer_norm_eps=1e-12, initializer_range=0.02, pre_layer_norm=False, activation='gelu', dtype='fp32', batch_size=None, max_seq_length=None, gelu_checkpoint=False, normalize_invertible=False, attn_dropout_checkpoint=False, stochastic_mode=False, test_gemm=False)
  - TransformerLayer(config)
  - TransformerLayer.config
  - TransformerLayer.layer_id
  - TransformerLayer.forward(self, x, attention_mask=None, causal=False, *, cu_seqlens=None, max_seqlen=None)
  - TransformerLayer.explain(self, x, attention_mask=None, causal=False, *, cu_seqlens=None, max_seqlen=None)
  - create_layer(config)
  - dense_no_bias_function(input, weight)
  - fused_dense_function(input, weight, bias)
  - fused_dense_gelu_dense_function(input, weight1, bias1, weight2, bias2)
  - geglu_linear(x, y, weight, bias=None)
  - glu_linear(x, y, weight, bias=None)
  - initialize(model, config=None)
  - live_layers()
  - pack(x, keep)
  - replace_layers(model, skip_padding='auto', **options)
  - restore_layers(model)
  - swiglu_linear(x, y, weight, bias=None)
  - unpack(packed, packing)
  - ops.linear_bias_backward(input, weight, d_output)
  - ops.linear_bias_forward(input, weight, bias)
  - ops.linear_gelu_linear_backward(input, gelu_in, output1, weight1, weight2, d_output2)
  - ops.linear_gelu_linear_forward(input, weight1, bias1, weight2, bias2)
  - compat.deepspeed.DeepSpeedTransformerConfig(batch_size=-1, hidden_size=-1, intermediate_size=-1, heads=-1, attn_dropout_ratio=-1, hidden_dropout_ratio=-1, num_hidden_layers=-1, initializer_range=-1, layer_norm_eps=1e-12, local_rank=-1, seed=-1, fp16=False, pre_layer_norm=True, normalize_invertible=False, gelu_checkpoint=False, adjust_init_range=True, attn_dropout_checkpoint=False, stochastic_mode=False, return_tuple=False, training=True)
  - compat.deepspeed.DeepSpeedTransformerConfig.from_dict(json_object)
  - compat.deepspeed.DeepSpeedTransformerConfig.from_json_file(json_file)
  - compat.deepspeed.DeepSpeedTransformerLayer(config, initial_weights=None, initial_biases=None)
  - compat.deepspeed.DeepSpeedTransformerLayer.config
  - compat.deepspeed.DeepSpeedTransformerLayer.forward(self, hidden_states, attention_mask=None, head_mask=None, layer_head_mask=None, encoder_hidden_states=None, encoder_attention_mask=None, past_key_value=None, output_attentions=False, grads=None)
  - compat.deepspeed.DeepSpeedTransformerLayer.layer_id
  - compat.deepspeed.DeepSpeedTransformerLayer.explain(self, x, attention_mask=None, causal=False, *, cu_seqlens=None, max_seqlen=None)

# Every key of a run, at its default but for data.train, train.steps and output.
keys:
  model.hidden_size: 768
  model.heads: 12
  model.intermediate_size: null
  model.num_hidden_layers: 12
  model.max_position_embeddings: 512
  model.activation: "gelu"
  model.pre_layer_norm: false
  model.layer_norm_eps: 1.0e-12
  model.initializer_range: 0.02
  model.attn_dropout_ratio: 0.1
  model.hidden_dropout_ratio: 0.1
  model.position_init: "sinusoidal"
  model.next_sentence: false
  model.init_from: null
  data.train: ["text"]
  data.valid: null
  data.text_column: "text"
  data.documents: "auto"
  data.tokenizer: null
  data.vocab_size: 30522
  data.seq_length: 512
  data.mask_ratio: 0.15
  data.whole_word_mask: false
  data.cache: null
  engine.seed: 0
  engine.device: "auto"
  engine.precision: "auto"
  engine.optimizer.name: "adamw"
  engine.optimizer.lr: 0.0006
  engine.optimizer.betas: [0.9, 0.98]
  engine.optimizer.eps: 1.0e-6
  engine.optimizer.weight_decay: 0.01
  engine.optimizer.bias_correction: true
  engine.optimizer.trust_ratio: null
  engine.schedule.name: "linear"
  engine.schedule.warmup_ratio: 0.1
  engine.gradient_clipping: 1.0
  engine.gradient_checkpointing: null
  engine.gelu_checkpoint: null
  engine.normalize_invertible: null
  engine.attn_dropout_checkpoint: null
  engine.stochastic_mode: null
  engine.test_gemm: null
  train.steps: 10
  train.epochs: null
  train.batch_size: 256
  train.micro_batch_size: 32
  train.cuda_graph: "auto"
  train.log_every: 10
  train.valid_every: 500
  train.checkpoint_every: 500
  train.keep_checkpoints: 3
  output: "out"

# Where each shipped config differs from those.
configs:
  bert-base:
    engine.optimizer.lr: 0.0003
    train.steps: 100000
    train.valid_every: 1000
    train.checkpoint_every: 1000
  bert-large-phase1:
    model.hidden_size: 1024
    model.heads: 16
    model.num_hidden_layers: 24
    model.next_sentence: true
    data.seq_length: 128
    data.cache: "runs/bert-large-cache"
    engine.precision: "fp16"
    engine.optimizer.name: "lamb"
    engine.optimizer.lr: 0.011
    engine.optimizer.betas: [0.9, 0.999]
    engine.optimizer.bias_correction: false
    engine.optimizer.trust_ratio: [0.01, 0.3]
    engine.schedule.warmup_ratio: 0.06
    train.steps: 7500
    train.batch_size: 65536
    train.micro_batch_size: 128
    train.log_every: 1
    train.valid_every: 100
    train.checkpoint_every: 50
  bert-large-phase2:
    model.next_sentence: true
    model.init_from: "runs/bert-large-phase1"
    data.cache: "runs/bert-large-cache"
    engine.seed: 1
    engine.precision: "fp16"
    engine.optimizer.name: "lamb"
    engine.optimizer.lr: 0.002
    engine.optimizer.betas: [0.9, 0.999]
    engine.optimizer.bias_correction: false
    engine.optimizer.trust_ratio: [0.01, 0.3]
    train.steps: 1600
    train.batch_size: 32768
    train.log_every: 1
    train.valid_every: 50
    train.checkpoint_every: 25
  bert-large:
    model.hidden_size: 1024
    model.heads: 16
    model.num_hidden_layers: 24
    engine.optimizer.lr: 0.00015
    train.steps: 100000
    train.valid_every: 1000
    train.checkpoint_every: 1000
  continue:
    model.init_from: "source"
    engine.optimizer.lr: 5.0e-5
    engine.schedule.warmup_ratio: 0.06
    train.steps: null
    train.epochs: 3.0
    train.batch_size: 32
    train.micro_batch_size: 16
    train.valid_every: 250
    train.checkpoint_every: 250
  quickstart:
    model.hidden_size: 128
    model.heads: 2
    model.num_hidden_layers: 2
    model.max_position_embeddings: 32
    data.vocab_size: 2048
    data.seq_length: 32
    engine.optimizer.lr: 0.002
    train.steps: 1000
    train.batch_size: 64
    train.micro_batch_size: 64
    train.log_every: 50
    train.valid_every: 200
    train.checkpoint_every: 200

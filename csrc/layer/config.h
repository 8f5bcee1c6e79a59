#pragma once

#include <cstdint>

#include "kernels/activation_table.h"

namespace engine {

// Python has validated these; TransformerConfig documents them.
struct LayerConfig {
  int64_t hidden_size, heads, intermediate_size;
  Activation activation;
  bool pre_layer_norm;
  double layer_norm_eps;
  double attention_dropout, attention_output_dropout, output_dropout;
  bool gelu_checkpoint, normalize_invertible, test_gemm;
  int64_t expected_tokens;  // sizes the workspace ahead; 0 where unknown

  int64_t pre_activation_size() const { return is_gated(activation) ? 2 * intermediate_size : intermediate_size; }
  bool recomputes_activation() const { return gelu_checkpoint || is_gated(activation); }
};

}  // namespace engine

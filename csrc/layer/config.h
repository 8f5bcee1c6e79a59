#pragma once

#include <cstdint>

#include "kernels/activation_table.h"

namespace engine {

// Each field once, under its name in Python, which has validated it. docs/layer.md describes them.
#define LAYER_CONFIG_FIELDS(FIELD)        \
  FIELD(int64_t, hidden_size)             \
  FIELD(int64_t, heads)                   \
  FIELD(int64_t, intermediate_size)       \
  FIELD(Activation, activation)           \
  FIELD(bool, pre_layer_norm)             \
  FIELD(double, layer_norm_eps)           \
  FIELD(double, attn_dropout_ratio)       \
  FIELD(double, attention_output_dropout) \
  FIELD(double, hidden_dropout_ratio)     \
  FIELD(bool, gelu_checkpoint)            \
  FIELD(bool, normalize_invertible)       \
  FIELD(bool, test_gemm)                  \
  FIELD(int64_t, expected_tokens) /* sizes the workspace ahead; 0 where unknown */

struct LayerConfig {
#define DECLARE(Type, name) Type name;
  LAYER_CONFIG_FIELDS(DECLARE)
#undef DECLARE

  int64_t pre_activation_size() const { return is_gated(activation) ? 2 * intermediate_size : intermediate_size; }
  bool recomputes_activation() const { return gelu_checkpoint || is_gated(activation); }
};

}  // namespace engine

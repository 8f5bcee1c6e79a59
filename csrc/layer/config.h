#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/activation_table.h"
#include "kernels/relative.h"

namespace engine {

// Each field once, under its name in Python, which has validated it. docs/layer.md describes them.
#define LAYER_CONFIG_FIELDS(FIELD)                  \
  FIELD(int64_t, hidden_size)                       \
  FIELD(int64_t, heads)                             \
  FIELD(int64_t, kv_heads)                          \
  FIELD(int64_t, head_size)                         \
  FIELD(bool, qk_norm)                              \
  FIELD(int64_t, intermediate_size)                 \
  FIELD(Activation, activation)                     \
  FIELD(bool, pre_layer_norm)                       \
  FIELD(bool, attention_bias)                       \
  FIELD(bool, mlp_bias)                             \
  FIELD(bool, norm_bias)                            \
  FIELD(std::string, norm)                          \
  FIELD(bool, input_norm)                           \
  FIELD(std::optional<double>, rotary_theta)        \
  FIELD(std::optional<int64_t>, window)             \
  FIELD(std::optional<int>, max_relative_positions) \
  FIELD(std::optional<int>, position_buckets)       \
  FIELD(bool, fp32_residual)                        \
  FIELD(double, layer_norm_eps)                     \
  FIELD(double, attn_dropout_ratio)                 \
  FIELD(double, attention_output_dropout)           \
  FIELD(double, activation_dropout)                 \
  FIELD(double, hidden_dropout_ratio)               \
  FIELD(bool, gelu_checkpoint)                      \
  FIELD(bool, normalize_invertible)                 \
  FIELD(bool, test_gemm)                            \
  FIELD(int64_t, expected_tokens) /* sizes the workspace ahead; 0 where unknown */

struct LayerConfig {
#define DECLARE(Type, name) Type name;
  LAYER_CONFIG_FIELDS(DECLARE)
#undef DECLARE

  kernels::AttentionShape attention_shape() const { return {int(heads), int(kv_heads), int(head_size)}; }
  kernels::Buckets buckets() const {
    const int farthest = max_relative_positions.value_or(0);
    return {position_buckets.value_or(farthest), position_buckets.value_or(0) / 2, farthest};
  }
  int64_t pre_activation_size() const { return is_gated(activation) ? 2 * intermediate_size : intermediate_size; }
  bool is_rms() const { return norm == "rms"; }
  bool has_input_norm() const { return pre_layer_norm && input_norm; }
  bool has_outer_norm() const { return !pre_layer_norm || input_norm; }
  bool recomputes_activation() const { return gelu_checkpoint || is_gated(activation); }
};

}  // namespace engine

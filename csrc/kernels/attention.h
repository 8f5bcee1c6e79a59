// Attention over packed tokens. No kernel keeps the scores: backward rebuilds them from each row's log-sum-exp.
#pragma once

#include <cmath>

#include "kernels/attention_shape.h"
#include "kernels/band.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"
#include "kernels/relative.h"
#include "kernels/sequences.h"

namespace engine::kernels {

// Added to the scores.
struct ScoreBias {
  Values values;  // null for none
  int64_t sequence_stride, head_stride, query_stride, key_stride;

  HOST_DEVICE int64_t row(int sequence, int head, int query) const {
    return sequence * sequence_stride + head * head_stride + query * query_stride;
  }
};

// A type's minimum means "masked". As a number it would swallow the row's log-sum-exp where every key has it.
HOST_DEVICE float masked_or(float bias) { return bias < -1e30f ? -INFINITY : bias; }

struct AttentionProblem : AttentionShape {
  Type type;
  const void* qkv;  // [tokens, qkv_heads(), head_size]
  Sequences sequences;
  float scale;
  ScoreBias bias;
  Band band;
  Dropout dropout;
  RelativePositions relative;

  // Under relative positions and a mask for each key, a masked token's own query weighs all keys alike, as in DeBERTa.
  HOST_DEVICE bool masks_queries() const { return relative.table && bias.values.data && !bias.query_stride; }
};

// A row whose keys are all masked gets an output of zero and a log-sum-exp of +infinity.
struct AttentionForward {
  AttentionProblem problem;
  void* output;         // [tokens, heads, head_size]
  float* log_sum_exp;   // [heads, tokens]
  Fp8Estimate rounded;  // the output in e4m3, on Hopper

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

struct AttentionBackward {
  AttentionProblem problem;
  const void* output;
  const float* log_sum_exp;
  const void* d_output;
  void* d_qkv;          // [tokens, 3, heads, head_size]: each head of Q gives its own share of dK and dV
  Fp8Estimate rounded;  // d_qkv in e5m2, on Hopper
  float* row_dots;      // [heads, tokens], scratch for d_output . output on a GPU
  float* d_scores;      // [count, heads, max_length, max_length], zeroed; null unless the bias wants a gradient
  // Partial sums of the gradient of the table by distance, which need no zeroing; null unless it is wanted.
  float* d_relative;
  int relative_parts;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

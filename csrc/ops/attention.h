// Self-attention on packed QKV. One op, with several paths behind it; none keeps the scores or a dropout mask.
#pragma once

#include "kernels/attention_shape.h"
#include "kernels/band.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"
#include "kernels/qk_norm.h"
#include "kernels/relative.h"
#include "kernels/rotary.h"
#include "support/context.h"

namespace engine::ops {

// How the tokens form sequences, and which keys each query sees.
struct Batch {
  int64_t sequences = 0;
  int64_t max_length = 0;
  Tensor cu_seqlens;  // [sequences + 1], int32; undefined where every sequence has max_length
  Tensor bias;        // added to the scores; broadcasts to [sequences, heads, max_length, max_length]; may be undefined
  Band band;
  Tensor positions;  // [tokens], int32, for the rotation; undefined where they are the places in each sequence

  kernels::Sequences sequences_of(const Tensor& rows) const {
    return {pointer<int32_t>(cu_seqlens), int(sequences), int(max_length), int(rows.size(0))};
  }
};

enum class AttentionPath { general, flash, efficient, mma, hopper, disentangled };

inline bool in_library(AttentionPath path) { return path == AttentionPath::flash || path == AttentionPath::efficient; }

// All that decides the path. No length is among it, so a compiled graph knows the path ahead.
struct AttentionKind {
  at::Device device;
  at::ScalarType type;
  kernels::AttentionShape shape;
  bool empty, packed;
  enum Bias { none, per_key, general, learned } bias;  // `learned` wants a gradient
  Band band;
  bool relative = false;
};

struct AttentionChoice {
  AttentionPath path;
  const char* description;  // the path, and why
};

AttentionChoice choose_attention(const AttentionKind& kind);

struct Attention {
  kernels::AttentionShape shape;
  Batch batch;
  Dropout dropout;
  AttentionPath path;
  double rotary_theta = 0;  // 0 for no rotary positions
  Tensor frequencies;       // [head_size / 2], fp32, in place of those of `rotary_theta`; may be undefined
  Tensor qk_scales;         // [2 head_size], fp32, of the norm on each head of Q and K; undefined for none
  double qk_epsilon = 0;
  Tensor position_table;  // [2 buckets.span, qkv_width()]: the relative positions' own QKV; undefined for none
  kernels::Buckets buckets{};

  kernels::QkNorm qk_norm() const { return {pointer<float>(qk_scales), float(qk_epsilon)}; }
  kernels::Rotary rotary() const {
    return {float(rotary_theta), shape.head_size, pointer<int32_t>(batch.positions), pointer<float>(frequencies)};
  }
  // Whether its output, or its gradient, may be given an Fp8Estimate. Our kernels fill it in, and on the CPU `rounded`
  // does.
  bool rounds_output() const { return path == AttentionPath::general || path == AttentionPath::hopper; }
  bool rounds_gradient() const { return rounds_output() || rotary_theta || finishes_gradient(); }
  // Whether a pass follows the attention's backward, to sum groups of heads or to go through their norm.
  bool finishes_gradient() const { return shape.kv_heads != shape.heads || qk_scales.defined(); }
};

struct Qkv {
  Tensor values;    // [tokens, shape.qkv_width()], with Q and K normed and rotated (ops/qkv.h)
  Tensor unnormed;  // [tokens, shape.qk_width()]: Q and K before their norm, where there is one and backward follows
};

struct Attended {
  Tensor output;        // [tokens, shape.q_width()]
  Tensor log_sum_exp;   // [heads, tokens], fp32
  Tensor library_seed;  // [2], int64: where torch's kernels drew their dropout; undefined on our own paths
};

// `qkv` are the values of a Qkv.
Attended attention(const Tensor& qkv, const Attention& attention, const Context& context,
                   const kernels::Fp8Estimate& rounded = {});

struct AttentionGradients {
  Tensor d_qkv;
  Tensor d_bias;  // of the shape and type of the batch's bias, if asked for
};

// What a backward is to find besides d_qkv.
struct AttentionWanted {
  bool score_bias = false;
  Gradient qkv_bias;  // the column sums of d_qkv
  Gradient qk_scales, position_table;

  bool any() const { return score_bias || qkv_bias || qk_scales || position_table; }
};

// d_qkv is the gradient of the QKV before its norm and its rotation.
AttentionGradients attention_gradient(const Tensor& d_output, const Qkv& qkv, const Attended& attended,
                                      const Attention& attention, const AttentionWanted& wanted, const Context& context,
                                      const kernels::Fp8Estimate& rounded = {});

}  // namespace engine::ops

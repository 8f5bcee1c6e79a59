// Self-attention on packed QKV. One op, with several paths behind it; none keeps the scores or a dropout mask.
#pragma once

#include "kernels/attention_shape.h"
#include "kernels/band.h"
#include "kernels/dropout.h"
#include "kernels/fp8.h"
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

enum class AttentionPath { general, flash, efficient, hopper };

inline bool in_library(AttentionPath path) { return path == AttentionPath::flash || path == AttentionPath::efficient; }

// All that decides the path. No length is among it, so a compiled graph knows the path ahead.
struct AttentionKind {
  at::Device device;
  at::ScalarType type;
  kernels::AttentionShape shape;
  bool empty, packed;
  enum Bias { none, per_key, general, learned } bias;  // `learned` wants a gradient
  bool windowed = false;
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

  kernels::Rotary rotary() const {
    return {float(rotary_theta), shape.head_size, pointer<int32_t>(batch.positions), pointer<float>(frequencies)};
  }
  // Whether its output, or its gradient, may be given an Fp8Guess. Our kernels fill it in, and on the CPU `rounded`
  // does.
  bool rounds_output() const { return !in_library(path); }
  bool rounds_gradient() const { return rounds_output() || rotary_theta; }
};

struct Attended {
  Tensor output;        // [tokens, shape.q_width()]
  Tensor log_sum_exp;   // [heads, tokens], fp32
  Tensor library_seed;  // [2], int64: where torch's kernels drew their dropout; undefined on our own paths
};

// `qkv` is [tokens, shape.qkv_width()]. Under rotary positions it is rotated already (ops/rotary.h).
Attended attention(const Tensor& qkv, const Attention& attention, const Context& context,
                   const kernels::Fp8Guess& rounded = {});

struct AttentionGradients {
  Tensor d_qkv;
  Tensor d_bias;  // of the shape and type of the batch's bias, if asked for
};

// d_qkv is the gradient of the QKV before its rotation. `d_qkv_bias` takes its column sums.
AttentionGradients attention_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                      const Attention& attention, bool bias_wanted, const Gradient& d_qkv_bias,
                                      const Context& context, const kernels::Fp8Guess& rounded = {});

}  // namespace engine::ops

// Self-attention on packed QKV. One op, with several paths behind it; none keeps the scores or a dropout mask.
#pragma once

#include "kernels/band.h"
#include "kernels/dropout.h"
#include "support/context.h"

namespace engine::ops {

// How the tokens form sequences, and which keys each query sees.
struct Batch {
  int64_t sequences = 0;
  int64_t max_length = 0;
  Tensor cu_seqlens;  // [sequences + 1], int32; undefined where every sequence has max_length
  Tensor bias;        // added to the scores; broadcasts to [sequences, heads, max_length, max_length]; may be undefined
  Band band;
};

enum class AttentionPath { general, flash, efficient, hopper };

inline bool in_library(AttentionPath path) { return path == AttentionPath::flash || path == AttentionPath::efficient; }

// All that decides the path. No length is among it, so a compiled graph knows the path ahead.
struct AttentionKind {
  at::Device device;
  at::ScalarType type;
  int64_t head_size;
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
  int64_t heads;
  Batch batch;
  Dropout dropout;
  AttentionPath path;
};

struct Attended {
  Tensor output;        // [tokens, hidden]
  Tensor log_sum_exp;   // [heads, tokens], fp32
  Tensor library_seed;  // [2], int64: where torch's kernels drew their dropout; undefined on our own paths
};

// `qkv` is [tokens, 3 hidden]: all of Q, then K, then V.
Attended attention(const Tensor& qkv, const Attention& attention, const Context& context);

struct AttentionGradients {
  Tensor d_qkv;
  Tensor d_bias;  // of the shape and type of the batch's bias, if asked for
};

// `d_qkv_bias` takes the column sums of d_qkv.
AttentionGradients attention_gradient(const Tensor& d_output, const Tensor& qkv, const Attended& attended,
                                      const Attention& attention, bool bias_wanted, const Gradient& d_qkv_bias,
                                      const Context& context);

}  // namespace engine::ops

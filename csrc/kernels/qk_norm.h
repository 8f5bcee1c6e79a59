// An RMSNorm on each head of Q and of K, and the last pass over the gradient of a QKV.
#pragma once

#include "kernels/attention_shape.h"
#include "kernels/fp8.h"

namespace engine::kernels {

struct QkNorm {
  static constexpr int kMostHeadSize = 1024;

  const float* scales = nullptr;  // [2, head_size]: for Q's heads and for K's; null for no norm
  float epsilon = 0;
};

// In place.
struct NormHeads {
  Type type;
  void* qkv;       // [tokens, shape.qkv_width()]
  void* unnormed;  // [tokens, shape.qk_width()]: takes Q and K as they were; null where no backward follows
  int64_t tokens;
  AttentionShape shape;
  QkNorm norm;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// Adds up the shares of each head's dK and dV, and takes dQ and dK back through the norm, if there is one.
struct FinishQkvGradient {
  Type type;
  const void* shares;  // [tokens, heads + 2 kv_heads shares_per_head, head_size]
  int shares_per_head;
  void* d_qkv;  // may be `shares`, where each head has one
  const void* unnormed;
  int64_t tokens;
  AttentionShape shape;
  QkNorm norm;
  float* partials;  // [parts, 2, head_size]: sums for the gradient of the scales; may be null
  int64_t parts;
  Fp8Estimate rounded;  // d_qkv in e5m2; not written on the CPU

  HOST_DEVICE int shares_of(int head) const { return head < shape.heads ? 1 : shares_per_head; }
  // Where in `shares` the first one of a token's head starts.
  HOST_DEVICE int64_t first_share(int64_t token, int head) const {
    const int place = head < shape.heads ? head : shape.heads + (head - shape.heads) * shares_per_head;
    return (token * (shape.heads + 2 * shape.kv_heads * shares_per_head) + place) * shape.head_size;
  }

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

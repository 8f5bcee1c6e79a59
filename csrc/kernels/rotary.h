// Rotary positions. Column i of a head's first half and column i of its second half form a pair, which turns by the
// token's position times the pair's frequency.
#pragma once

#include <cmath>

#include "kernels/attention_shape.h"
#include "kernels/fp8.h"
#include "kernels/sequences.h"

namespace engine::kernels {

struct Rotary {
  float theta;  // 0 for no rotation
  int head_size;
  const int32_t* positions;  // [tokens]; null where a token's position is its place in its sequence
  const float* frequencies;  // [head_size / 2]; null where they follow from `theta`

  // Rounded to fp32 at the same steps as in transformers: at a position of thousands, the rounding shows.
  HOST_DEVICE float frequency(int pair) const {
    if (frequencies) return frequencies[pair];
    return 1.f / float(pow(double(theta), double(float(2 * pair) / float(head_size))));
  }
  HOST_DEVICE int position(const Sequences& sequences, int token) const {
    return positions ? positions[token] : sequences.place_of(token);
  }
  // Whether the Hopper kernels rotate on the way: a thread must hold both columns of a pair, and the host must know the
  // frequencies.
  bool suits_hopper() const {
    return !frequencies && (head_size == 16 || head_size == 32 || head_size == 64 || head_size == 128);
  }
};

// Rotates Q and K in place.
struct Rotate {
  Type type;
  void* qkv;  // [tokens, shape.qkv_width()]
  Sequences sequences;
  AttentionShape shape;
  Rotary rotary;
  bool backward;        // the other way, as a gradient goes
  Fp8Estimate rounded;  // for all of that gradient, V's too; not written on the CPU

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// How packed tokens form sequences.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct Span {
  int first, length;
};

struct Sequences {
  const int32_t* offsets;  // [count + 1]; null where all have `max_length`
  int count, max_length, tokens;

  // Clamped, so that no value in `offsets` leads outside the tokens.
  HOST_DEVICE Span operator[](int i) const {
    if (!offsets) return {i * max_length, max_length};
    const int first = clamp(offsets[i], 0, tokens);
    return {first, clamp(clamp(offsets[i + 1], first, tokens) - first, 0, max_length)};
  }

  // How many tokens of its sequence come before this one.
  HOST_DEVICE int place_of(int token) const {
    if (!offsets) return token % max_length;
    int sequence = 0;
    for (int candidates = count; candidates > 1; candidates -= candidates / 2) {
      if (offsets[sequence + candidates / 2] <= token) sequence += candidates / 2;
    }
    return token - offsets[sequence];
  }

  static HOST_DEVICE int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }
};

}  // namespace engine::kernels

// Rotary positions on results that are still in registers. The angles are worked out on the spot, which is quicker than
// waiting for a table.
#pragma once

#include "cuda/common.cuh"
#include "cuda/unrolled.cuh"
#include "kernels/rotary.h"

namespace engine::cuda {

struct Angle {
  float cosine, sine;

  __device__ __forceinline__ void turn(float& first, float& second) const {
    const float before = first;
    first = before * cosine - second * sine, second = second * cosine + before * sine;
  }
};

// A phase counts 2^32 to the turn, so that whole turns drop out of a product as it overflows, exactly.
struct Angles {
  static constexpr int kMostPairs = 64;

  kernels::Rotary rotary;
  uint32_t phases[kMostPairs];  // of each pair, at position 1

  static Angles of(const kernels::Rotary& rotary, bool backward) {
    Angles angles{rotary, {}};
    for (int pair = 0; rotary.theta && pair < rotary.head_size / 2; ++pair) {
      const double turns = std::fmod(rotary.frequency(pair) / (backward ? -2 * M_PI : 2 * M_PI), 1);
      angles.phases[pair] = std::llround(std::ldexp(turns, 32));
    }
    return angles;
  }

  static __device__ __forceinline__ Angle at(uint32_t phase, int position) {
    const float radians = float(int(phase * position)) * float(M_PI / 0x80000000u);
    return {__cosf(radians), __sinf(radians)};
  }

  // Rotates the whole heads among `columns` of a product, whose two rows in this thread are at these positions.
  // `element(i)` is a reference to row i / 2 % 2 and column i / 4 * 8 + 2 (lane % 4) + i % 2.
  template <int head_size, int columns, class Element>
  __device__ __forceinline__ void rotate(const int (&positions)[2], Element&& element) const {
    const uint32_t* own = phases + threadIdx.x % 4 * 2;
    UNROLLED(i, head_size / 4) {
      const Angle angle = at(own[i / 4 * 8 + i % 2], positions[i / 2 % 2]);
      UNROLLED(head, columns / head_size) {
        angle.turn(element(head * head_size / 2 + i), element(head * head_size / 2 + head_size / 4 + i));
      }
    }
  }

  // Calls `body(head_size)` with a constant, which lies between these two.
  template <int least, int most, class Body>
  __device__ __forceinline__ void with_head_size(Body&& body) const {
    if (least == most || rotary.head_size == most) {
      body(std::integral_constant<int, most>{});
    } else if constexpr (least < most) {
      with_head_size<least, most / 2>(body);
    }
  }
};

}  // namespace engine::cuda

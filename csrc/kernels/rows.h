// Moves rows between a padded batch and a packed one, and converts their type on the way.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct MoveRows {
  Values input;
  Destination output;
  int64_t input_rows, output_rows, columns;
  const int64_t* positions;  // rising: where each packed row lies in the padded batch
  bool to_packed;

  // The row of the input that a row of the output gets, or -1 for zeros. No value in `positions` leads outside.
  HOST_DEVICE int64_t source_of(int64_t row) const {
    if (to_packed) return positions[row] >= 0 && positions[row] < input_rows ? positions[row] : -1;
    int64_t low = 0;
    for (int64_t high = input_rows; low < high;) {
      const int64_t middle = (low + high) / 2;
      positions[middle] < row ? low = middle + 1 : high = middle;
    }
    return low < input_rows && positions[low] == row ? low : -1;
  }

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

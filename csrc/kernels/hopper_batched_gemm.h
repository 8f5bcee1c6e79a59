// Many products of one shape on Hopper, of contiguous bf16 stacks whose rows start on 16 bytes. It exists under
// WITH_SM90 only.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

// output = scale (a b + addend_share addend), for each matrix.
struct HopperBatchedGemm {
  int count, rows, columns, depth;
  const void *a, *b;                      // [count, rows, depth] and [count, depth, columns], unless transposed
  bool a_is_transposed, b_is_transposed;  // not both
  bool symmetric;                         // the result is, so one triangle is computed and then mirrored
  const void* addend;                     // optional: like the output
  float scale, addend_share;
  void* output;  // [count, rows, columns]

  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

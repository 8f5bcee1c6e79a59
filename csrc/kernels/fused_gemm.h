// Hopper's GEMMs with an activation in the epilogue, for a half type and an activation that is not gated. Matrices are
// contiguous and start on 16 bytes, and `columns` and `depth` are multiples of 8. They exist under WITH_SM90 only.
#pragma once

#include "kernels/activation_table.h"

namespace engine::kernels {

struct FusedGemm {
  static constexpr int kTileRows = 192, kTileColumns = 128;

  Activation activation;
  Type type;
  int rows, columns, depth;
  const void* a;       // [rows, depth]
  const void* weight;  // [columns, depth] forward, [depth, columns] backward
  void* output;        // [rows, columns]
  void* kept;          // [rows, columns]: the pre-activation, or the curve's slope there
  bool kept_is_slope;
};

// output = curve(a weight^T + bias). It writes `kept`, unless that is null.
struct GemmActivate : FusedGemm {
  const void* bias;  // optional

  void on_cuda(const Gpu& gpu) const;
};

// output = (a weight) * slope. It reads `kept`.
struct GemmActivateBackward : FusedGemm {
  void* recomputed;  // optional: takes the curve's value; needs the pre-activation
  float* partials;   // optional: [ceil(rows / kTileRows), columns], the column sums of each tile of the output

  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

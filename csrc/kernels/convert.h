// Copies several matrices in one launch, converting their types.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct Convert {
  static constexpr int kMostPieces = 20;

  // `count` elements, times `scale`, in rows of `columns` that start a stride apart.
  struct Piece {
    Values from;
    Destination to;
    int64_t count;
    int32_t columns, from_stride, to_stride;
    float scale;

    HOST_DEVICE bool is_contiguous() const { return from_stride == columns && to_stride == columns; }
  };

  Piece pieces[kMostPieces];
  int count = 0;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

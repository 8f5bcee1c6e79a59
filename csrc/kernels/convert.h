// Copies several arrays in one launch, converting their types.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

struct Convert {
  static constexpr int kMostPieces = 16;

  struct Piece {
    Values from;
    Destination to;
    int64_t count;
  };

  Piece pieces[kMostPieces];
  int count = 0;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// Sums over rows in a fixed order, which is what the gradient of a bias or of a norm's parameter is.
#pragma once

#include "kernels/types.h"

namespace engine::kernels {

// Sums the rows of a matrix in `parts` shares. The sums are fp64 for fp64, and otherwise fp32.
struct PartialSums {
  Values matrix;   // [rows, columns]
  void* partials;  // [parts, columns]
  int64_t rows, columns, parts;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// Adds up the partial sums of several vectors, which have one type.
struct FinishSums {
  static constexpr int kMostVectors = 9;

  struct Vector {
    Values partials;  // [parts, columns], fp32 or fp64, with rows `stride` apart
    Destination sums;
    int64_t parts, columns, stride;
  };

  Vector vectors[kMostVectors];
  int count = 0;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

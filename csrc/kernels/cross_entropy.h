// Softmax cross-entropy, straight from logits of any type. Columns from `classes` on are padding and take no
// probability. A row with a negative label is ignored; on a GPU, one whose label is too large gives NaN.
#pragma once

#include "kernels/indices.h"

namespace engine::kernels {

struct RowScore {
  float log_normalizer;  // the logarithm of the sum of the exponentials
  float loss;
  float correct;  // 1 where the label is the first of the largest logits
};

struct Score {
  float loss;  // the mean over the rows that count; 0 where none does
  float count;
  float correct;
};

struct CrossEntropy {
  Values logits;   // [rows, columns]
  Indices labels;  // [rows]
  RowScore* of_rows;
  Score* total;
  int64_t rows, columns, classes;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// Overwrites the logits with their gradient, and sums its columns for the bias on the way. `d_loss` is applied before
// rounding, so that a loss scale lifts small probabilities into the range of fp16.
struct CrossEntropyGradient {
  Destination logits;  // [rows, columns]
  Indices labels;      // [rows]
  const RowScore* of_rows;
  const Score* total;
  const float* d_loss;
  float* partials;  // [parts, columns]
  int64_t rows, columns, classes, parts;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// The sum of one row from each of a few tables, and its gradient, in a fixed order of sums.
#pragma once

#include "kernels/indices.h"

namespace engine::kernels {

constexpr int kMostTables = 3;

// Which row of a table each token takes. A GPU cannot raise without being waited for, so there an id outside the
// table gives NaN and takes no gradient.
struct Lookup {
  Indices ids;   // [tokens]
  int64_t rows;  // of the table

  HOST_DEVICE bool holds(int64_t id) const { return 0 <= id && id < rows; }
};

struct Embedding {
  Values tables[kMostTables];  // each [rows, columns]
  Lookup lookups[kMostTables];
  Destination output;  // [tokens, columns]
  int64_t count, tokens, columns;

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// Adds each token's gradient to its row of each table.
struct EmbeddingGradient {
  static constexpr int kChunk = 32;  // a GPU sums at most this many tokens in one warp

  Values d_output;                    // [tokens, columns]
  Destination d_tables[kMostTables];  // each [rows, columns]
  Lookup lookups[kMostTables];
  int64_t count, tokens, columns;
  uint64_t* keys;   // [2, count, tokens]; scratch, on a GPU only
  float* partials;  // [count, chunks, columns]; likewise

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

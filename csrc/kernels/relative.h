// The position terms of disentangled attention (He et al., 2021). A query i and a key j get two more products:
// Q_i . position key of (i - j), and K_j . position query of (i - j).
//
// Distances share rows of the table in buckets. One pass spreads the table out to a row for each distance, and another
// folds its gradient back, so the attention kernels know no buckets.
#pragma once

#include <cmath>

#include "kernels/attention_shape.h"
#include "kernels/band.h"

namespace engine::kernels {

struct Buckets {
  int span;      // the table has twice as many rows
  int exact;     // farther distances share buckets, by their logarithm; 0 where none do
  int farthest;  // the distance at which the logarithms reach the end of the table

  // It never falls as the distance grows. It is rounded to fp32 at the same steps as in transformers.
  HOST_DEVICE int row_of(int distance) const {
    int size = distance < 0 ? -distance : distance;
    if (exact && size > exact) {
      const float own = float(log(double(float(size) / float(exact))));
      const float whole = float(log(double(float(double(farthest - 1) / exact))));
      size = int(fminf(ceilf(own / whole * float(exact - 1)), float(span))) + exact;
    }
    return distance < 0 ? (size < span ? span - size : 0) : (size < span ? span + size : 2 * span - 1);
  }

  // From this distance on, in either direction, the row stays the same.
  int reach() const {
    int low = 0, high = Band::kAll;
    const int first = row_of(-high), last = row_of(high);
    while (low < high) {
      const int middle = (low + high) / 2;
      row_of(-middle) == first&& row_of(middle) == last ? high = middle : low = middle + 1;
    }
    return low;
  }
};

// The layout of the table by distance, and of each partial sum of its gradient: [rows(), 2, heads, head_size], with the
// position queries before the position keys.
//
// A kernel that owns queries meets the position keys in the order of key - query, and one that owns keys meets the
// position queries in that of query - key. Both go in blocks of 64 such offsets. Where sequences are longer than the
// table, its outermost blocks lie wholly beyond the buckets' reach, and stand for all that are farther.
struct Distances {
  static constexpr int kBlock = 64;

  int blocks;  // on either side of 0

  static Distances of(const Buckets& buckets, int max_length) {
    return {int(std::min(ceil_div(max_length, kBlock), ceil_div(buckets.reach(), kBlock) + 1))};
  }

  HOST_DEVICE int most() const { return blocks * kBlock; }
  HOST_DEVICE int rows() const { return 2 * most() + 1; }
  HOST_DEVICE int clamped(int block) const { return block < -blocks ? -blocks : block < blocks ? block : blocks - 1; }

  // The row of the first offset in a block. The others follow it upwards for an owner of keys, and else downwards.
  HOST_DEVICE int first_row(int block, bool of_keys) const {
    return most() + clamped(block) * (of_keys ? kBlock : -kBlock);
  }
  // The rows of the gradient that those blocks cover. The one other row holds no value.
  HOST_DEVICE Range covered(bool of_queries) const { return of_queries ? Range{0, rows() - 1} : Range{1, rows()}; }
};

struct RelativePositions {
  const void* table = nullptr;  // by distance, of the attention's type; null for plain attention
  Distances distances{};
};

struct SpreadBuckets {
  Type type;
  const void* table;  // [2 span, 3, heads, head_size], laid out as a QKV whose V is not read
  int64_t width;      // heads x head_size
  Buckets buckets;
  Distances distances;
  void* by_distance;
  int32_t* rows;  // [distances.rows()]: takes the row of `table` that each came from

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

// In a fixed order.
struct FoldBuckets {
  const float* partials;  // [parts, distances.rows(), 2, width]
  int parts;
  int64_t width;
  Distances distances;
  const int32_t* rows;
  int table_rows;
  Destination d_table;  // [table_rows, 3, width]

  void on_cpu() const;
  void on_cuda(const Gpu& gpu) const;
};

}  // namespace engine::kernels

// Goto's scheme: a block of b is packed to stay in the second-level cache, and strips of a pass over it, one tile of
// registers at a time. Each thread packs for itself, so none waits for another.
#include "cpu/product.h"

#include <ATen/Parallel.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>

#include "kernels/types.h"

namespace engine::cpu {
namespace {

using Vector = at::vec::Vectorized<float>;

constexpr int kLanes = Vector::size(), kLine = 16;       // floats in a register, and in a cache line
constexpr int kTileRows = 6, kTileColumns = 2 * kLanes;  // twelve sums, of AVX2's sixteen registers
constexpr int kStripRows = 48, kBlockColumns = 256, kDepth = 256;
constexpr int kPaddedDepth = kDepth + kLine;  // keeps packed rows out of each other's cache sets

struct alignas(64) Packed {
  float a[kStripRows * kPaddedDepth];
  float b[kDepth * kBlockColumns];
};

// As panels of [depth, kTileColumns], with zeros past the last column.
void pack_block(const Factor& b, float* packed) {
  const int64_t depth = b.rows, whole = b.columns - b.columns % kTileColumns;
  int64_t packed_depth = depth;
  if (b.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t c = 0; c < whole; c += kTileColumns) {
        __builtin_prefetch(b.at(k + 4, c));
        std::memcpy(packed + c * depth + k * kTileColumns, b.at(k, c), sizeof(float[kTileColumns]));
      }
    }
  } else {
    packed_depth -= depth % kLanes;
    for (int64_t c = 0; c < whole; c += kLanes) {
      float* panel = packed + (c - c % kTileColumns) * depth + c % kTileColumns;
      for (int64_t k = 0; k < packed_depth; k += kLanes) {
        for (int next = kLanes; next < 2 * kLanes && k % kLine == 0; ++next) __builtin_prefetch(b.at(k, c + next));
        at::vec::transpose_mxn<float, kLanes, kLanes>(b.at(k, c), b.column_stride, panel + k * kTileColumns,
                                                      kTileColumns);
      }
    }
  }
  for (int64_t c = 0; c < b.columns; c += kTileColumns) {
    for (int64_t k = c < whole ? packed_depth : 0; k < depth; ++k) {
      float* row = packed + c * depth + k * kTileColumns;
      for (int i = 0; i < kTileColumns; ++i) row[i] = c + i < b.columns ? *b.at(k, c + i) : 0;
    }
  }
}

// A packed strip of a keeps the order of its source, so packing it transposes nothing.
template <bool by_row>
struct Strip {
  static constexpr int kRowStride = by_row ? kPaddedDepth : 1, kDepthStride = by_row ? 1 : kTileRows;

  static void pack(const Factor& a, float* packed) {
    const int64_t whole = by_row ? a.rows : a.rows - a.rows % kTileRows;
    if constexpr (by_row) {
      for (int64_t r = 0; r < whole; ++r) std::copy_n(a.at(r, 0), a.columns, packed + r * kPaddedDepth);
    } else {
      for (int64_t k = 0; k < a.columns; ++k) {
        for (int64_t r = 0; r < whole; r += kTileRows) {
          std::memcpy(packed + r * kPaddedDepth + k * kTileRows, a.at(r, k), sizeof(float[kTileRows]));
        }
      }
    }
    for (int64_t r = whole; r < round_up(a.rows, kTileRows); ++r) {
      float* row = packed + (r - r % kTileRows) * kPaddedDepth + r % kTileRows * kRowStride;
      for (int64_t k = 0; k < a.columns; ++k) row[k * kDepthStride] = r < a.rows ? *a.at(r, k) : 0;
    }
  }

  // Fetches one of the `shares` of a strip that is yet to be packed.
  static void prefetch(const Factor& a, int share, int shares) {
    const Factor runs = by_row ? a : a.transposed();
    const int count = runs.rows;
    for (int run = count * share / shares; run < count * (share + 1) / shares; ++run) {
      for (int64_t i = 0; i < runs.columns; i += kLine) __builtin_prefetch(runs.at(run, i), 0, 2);
    }
  }

  // The tile of `p` whose first element is at `row` and `column`.
  static void multiply(const float* a, const float* b, const Product& p, int64_t row, int64_t column) {
    const int rows = std::min<int64_t>(kTileRows, p.a.rows - row);
    const int columns = std::min<int64_t>(kTileColumns, p.b.columns - column);
    const int64_t output_stride = p.output_stride, addend_stride = p.addend_stride;
    float* output = p.output + row * output_stride + column;
    const float* addend = p.addend ? p.addend + row * addend_stride + column : nullptr;
    Vector sums[kTileRows][2];
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      sums[r][0] = sums[r][1] = Vector(0.f);
      __builtin_prefetch(output + r * output_stride), __builtin_prefetch(output + r * output_stride + kTileColumns - 1);
      if (addend) __builtin_prefetch(addend + r * addend_stride);
    }
#pragma GCC unroll 4
    for (const float* end = b + p.b.rows * kTileColumns; b != end; a += kDepthStride, b += kTileColumns) {
      const Vector left = Vector::loadu(b), right = Vector::loadu(b + kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r) {
        const Vector x(a[r * kRowStride]);
        sums[r][0] = at::vec::fmadd(x, left, sums[r][0]), sums[r][1] = at::vec::fmadd(x, right, sums[r][1]);
      }
    }
    const Vector scale(p.scale);
    const bool whole = rows == kTileRows && columns == kTileColumns;
    float edge[kTileRows][kTileColumns];
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kTileRows; ++i) {
      const int r = i / 2, c = i % 2 * kLanes;
      const Vector rest = whole && addend ? Vector::loadu(addend + r * addend_stride + c) : Vector(0.f);
      at::vec::fmadd(sums[r][i % 2], scale, rest).store(whole ? output + r * output_stride + c : &edge[r][c]);
    }
    for (int r = 0; r < rows && !whole; ++r) {
      for (int c = 0; c < columns; ++c) {
        output[r * output_stride + c] = edge[r][c] + (addend ? addend[r * addend_stride + c] : 0);
      }
    }
  }
};

// For a product whose b is one block.
template <class Strip>
void multiply_block(const Product& p, Packed& packed) {
  const int64_t depth = p.b.rows;
  const auto strip_from = [&](int64_t row) {
    return p.a.block(row, 0, std::clamp<int64_t>(p.a.rows - row, 0, kStripRows), depth);
  };
  pack_block(p.b, packed.b);
  for (int64_t first = 0; first < p.a.rows; first += kStripRows) {
    const Factor strip = strip_from(first), next = strip_from(first + kStripRows);
    Strip::pack(strip, packed.a);
    const int tiles = ceil_div(strip.rows, kTileRows) * ceil_div(p.b.columns, kTileColumns);
    for (int r = 0, tile = 0; r < strip.rows; r += kTileRows) {
      for (int c = 0; c < p.b.columns; c += kTileColumns) {
        Strip::prefetch(next, tile++, tiles);
        Strip::multiply(packed.a + r * kPaddedDepth, packed.b + c * depth, p, first + r, c);
      }
    }
  }
}

// At most `rows` rows and kBlockColumns columns of the output, from `row` and `column` on.
void multiply_part(const Product& p, int64_t row, int64_t rows, int64_t column) {
  thread_local const std::unique_ptr<Packed> packed(new Packed);
  const int64_t columns = std::min<int64_t>(kBlockColumns, p.b.columns - column);
  Product part = p;
  part.output += row * p.output_stride + column;
  if (p.addend) part.addend += row * p.addend_stride + column;
  for (int64_t k = 0; k < p.b.rows; k += kDepth) {
    const int64_t depth = std::min<int64_t>(kDepth, p.b.rows - k);
    part.a = p.a.block(row, k, std::min(rows, p.a.rows - row), depth), part.b = p.b.block(k, column, depth, columns);
    (p.a.column_stride == 1 ? multiply_block<Strip<true>> : multiply_block<Strip<false>>)(part, *packed);
    part.addend = part.output, part.addend_stride = part.output_stride;
  }
}

}  // namespace

bool prefers_own_product() {
  const char* setting = std::getenv("BERT_ENGINE_CPU_GEMM");
  if (setting && *setting) {
    const std::string_view name(setting);
    TORCH_CHECK_VALUE(name == "own" || name == "torch", "BERT_ENGINE_CPU_GEMM must be own or torch; got ", name);
    return name == "own";
  }
#if defined(__AVX2__) && defined(__linux__)
  return __builtin_cpu_is("amd");  // torch's is Intel's MKL, which keeps its best kernels for Intel's processors
#else
  return false;
#endif
}

// Threads draw strips of a block's columns from a counter: many at first, since each draw packs b again, and few at
// the end, so that all finish together.
void own_product(const Product& p) {
  constexpr int64_t kWorkOfAThread = 1 << 20;  // the fewest multiplications that are worth waking one
  const int64_t strips = ceil_div(p.a.rows, kStripRows), total = strips * ceil_div(p.b.columns, kBlockColumns);
  const int64_t useful = std::min(total, ceil_div(p.a.rows * p.b.rows * p.b.columns, kWorkOfAThread));
  const int64_t threads = at::in_parallel_region() ? 1 : std::min<int64_t>(at::get_num_threads(), useful);
  const int64_t fewest = total < 4 * threads ? 1 : 2;
  std::atomic<int64_t> drawn{0};
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t first = drawn; first < total; first = drawn) {
      const int64_t count = std::min(strips - first % strips, std::max(fewest, (total - first) / (2 * threads - 1)));
      if (!drawn.compare_exchange_weak(first, first + count)) continue;
      multiply_part(p, first % strips * kStripRows, count * kStripRows, first / strips * kBlockColumns);
    }
  });
}

}  // namespace engine::cpu

// Disentangled attention on the tensor cores. A block of four warps owns 64 rows of one head, queries or keys, and
// walks through the others 64 at a time. Both position terms are made on the way (scores.cuh), so they never reach
// global memory.
//
// The kernels are written once, over a type `Products` that multiplies a warp's registers with a tile in shared memory:
// by `mma` in disentangled/warp_products.cu, and in the background by `wgmma` in sm90/disentangled.cu.
#pragma once

#include "cuda/mma/rows.cuh"
#include "kernels/disentangled.h"

namespace engine::disentangled {

using namespace mma;
using kernels::AttentionProblem;

constexpr int kRows = 64;
constexpr float kLog2e = 1.44269504089f;

// 64 x 64 half values, swizzled as `wgmma` expects.
struct alignas(1024) Tile {
  uint4 chunks[kRows * kRows / kPack];

  template <class T>
  __device__ SharedRows<T, kRows> rows() {
    return {chunks};
  }

  // By the whole block. What lies past the end of the head, or with `ends` of the sequence, becomes zeros.
  template <bool ends = true>
  __device__ __forceinline__ void load(const HeadRows& source, int first_row) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8, step = kSide * source.stride;
    const int left = chunk * kPack >= source.head_size ? 0 : ends ? source.length - first_row - row : kRows;
    const uint16_t* own = source.first + int64_t(first_row) * source.stride + (row * source.stride + chunk * kPack);
    UNROLLED(i, 4)
      copy_in<16>(&rows<fp16>().at(row, chunk) + i * kThreads, own + i * step, ends ? kSide * i < left : left > 0);
  }
};

// A warp's 16 rows of a tile, in fp32. Element i lies in row lane / 4 + 8 half(i), and column 2 (lane % 4) + column(i).
struct Strip {
  Sums fragments[1][4];

  __device__ float& operator[](int i) { return fragments[0][i / 8].at[i % 8]; }
  static constexpr __device__ int half(int i) { return i / 2 % 2; }
  static constexpr __device__ int column(int i) { return i / 4 * 8 + i % 2; }

  // Keeps the compiler from moving a use across the start or the end of a product that runs in the background.
  __device__ void pin() {
    UNROLLED(i, 32) asm volatile("" : "+f"((*this)[i])::"memory");
  }
};

// The same in half precision, as the left side of a product.
struct Left {
  Operand fragments[1][4];

  template <class T>
  static __device__ __forceinline__ Left rounded(const Strip& strip) {
    Left left;
    UNROLLED(c, 4) left.fragments[0][c] = Operand::rounded<T>(strip.fragments[0][c]);
    return left;
  }
  static __device__ __forceinline__ Left read(Tile& tile, int warp) {
    Left left;
    tile.rows<fp16>().from(kSide * warp).read(left.fragments);
    return left;
  }

  // Elements 2 i and 2 i + 1 of the strip.
  __device__ uint32_t& pair(int i) { return fragments[0][i / 4].at[i % 4]; }
  __device__ void pin() {
    UNROLLED(i, 16) asm volatile("" : "+r"(pair(i))::"memory");
  }
};

// A number for each of a tile's columns.
struct alignas(8) ByColumn {
  float values[kRows];

  __device__ float of_element(int i) const {
    const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + lane() % 4];
    return i % 2 ? pair.y : pair.x;
  }
};

// One tile of rows, of one head of one sequence.
struct Item {
  const AttentionProblem& problem;
  int head, sequence, tile;
  kernels::Span span;

  __device__ int tiles() const { return (span.length + kRows - 1) / kRows; }
  __device__ int64_t statistic(int query) const {
    return int64_t(head) * problem.sequences.tokens + span.first + query;
  }

  // In one of the `parts` of a [tokens, parts, heads, head_size].
  __device__ HeadRows rows(const void* tensor, int part = 0, int parts = 1) const {
    return {tensor, parts * problem.heads, problem.head_size, part * problem.heads + head, span.first, span.length};
  }
  __device__ HeadRows qkv(int part) const { return rows(problem.qkv, part, 3); }

  // The position queries or keys of the offsets that begin at `other_tile`, which may be -1.
  __device__ HeadRows positions(bool position_queries, int other_tile, bool of_keys) const {
    const kernels::RelativePositions& relative = problem.relative;
    HeadRows block(relative.table, 2 * problem.heads, problem.head_size, position_queries ? head : problem.heads + head,
                   relative.distances.first_row(other_tile - tile, of_keys), kRows);
    if (!of_keys) block.stride = -block.stride;
    return block;
  }

  // In the units of the unscaled scores; -infinity past the end of the sequence.
  __device__ float bias_of(int token) const {
    const kernels::ScoreBias& bias = problem.bias;
    if (token >= span.length) return -INFINITY;
    if (!bias.values.data) return 0;
    const float value = read(bias.values, bias.row(sequence, head, 0) + token * bias.key_stride);
    return __fdividef(kernels::masked_or(value), problem.scale);
  }
};

// The grid is [heads, parts]. Calls `body(item)` for the tiles of the batch whose number is the block's part, modulo
// the parts. So which block sums what never depends on timing.
template <class Body>
__device__ __forceinline__ void for_each_item(const AttentionProblem& problem, const Body& body) {
  int next = blockIdx.y;  // counted from the first tile of `base`
  for (int base = 0; base < problem.sequences.count; base += 32) {
    for (;; next += gridDim.y) {  // The scan is done again for each item, so that it takes no registers meanwhile.
      const kernels::Span own =
          base + lane() < problem.sequences.count ? problem.sequences[base + lane()] : kernels::Span{};
      const int tiles = (own.length + kRows - 1) / kRows;
      int through = tiles;
      UNROLLED(step, 5) {
        const int before = __shfl_up_sync(kWholeWarp, through, 1 << step);
        if (lane() >= 1 << step) through += before;
      }
      const int found = __popc(__ballot_sync(kWholeWarp, through <= next));
      const auto of_found = [&](int value) { return __shfl_sync(kWholeWarp, value, min(found, 31)); };
      if (found == 32) {
        next -= of_found(through);
        break;
      }
      __syncthreads();  // The last item is through with shared memory.
      body(Item{problem,
                int(blockIdx.x),
                base + found,
                next - of_found(through - tiles),
                {of_found(own.first), of_found(own.length)}});
    }
  }
}

// Which of a strip's probabilities dropout keeps. Each lane draws one of the 32 words that cover it.
template <bool of_keys>
class KeepMask {
 public:
  // `row` is the warp's first, and `column` the tile's.
  __device__ __forceinline__ void draw(const Item& item, uint64_t seed, int row, int column) {
    const int own = row / kSide, other = column / kSide + lane() / 8;
    const uint32_t drawn = attention_keep_word(item.problem.dropout, seed, item.head, item.span.first,
                                               of_keys ? other : own, of_keys ? own : other, lane() % 8);
    const int query = of_keys ? lane() % 4 * 2 : lane() / 4, key = of_keys ? lane() / 4 : lane() % 4 * 2;
    bits_ = 0;
    UNROLLED(c, 4) {
      const uint32_t word = __shfl_sync(kWholeWarp, drawn, 8 * c + word_in_tile(query, key));
      bits_ |= (word >> bit_in_word(query, key) & (of_keys ? 0x0f0f : 0xff)) << shift_of(c);
    }
  }

  __device__ bool keeps(int i) const {
    const int row = 8 * Strip::half(i), column = Strip::column(i % 8);
    return bits_ & 1u << (shift_of(i / 8) + (of_keys ? bit_in_word(column, row) : bit_in_word(row, column)));
  }

 private:
  static constexpr __device__ int shift_of(int fragment) {
    return of_keys ? fragment % 2 * 4 + fragment / 2 * 16 : 8 * fragment;
  }

  uint32_t bits_ = ~0u;
};

}  // namespace engine::disentangled

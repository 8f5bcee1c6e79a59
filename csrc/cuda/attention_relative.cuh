// The position terms in the general attention. Row i and column j of a tile are 64 n + j - i apart, so the tile meets
// block n of the offsets where j >= i, and block n - 1 elsewhere, in both at place (j - i) % 64.
#pragma once

#include "cuda/attention_block.cuh"

namespace engine::kernels::general {

// The position queries or keys of one block of offsets, as an owner of keys or of queries counts them.
template <class T>
__device__ Rows<T> positions(const Block<T>& block, bool position_queries, int number, bool of_keys) {
  const AttentionProblem& problem = block.problem;
  const int64_t row = problem.relative.distances.first_row(number, of_keys), stride = 2 * problem.q_width();
  T* table = static_cast<T*>(const_cast<void*>(problem.relative.table));
  return {table + row * stride + !position_queries * problem.q_width() + block.head * problem.head_size,
          of_keys ? stride : -stride, kSide, problem.head_size};
}

// into(i, j) = pick(the whole tile of `from`, i, j).
template <class T, class Pick>
__device__ void rearrange(const Block<T>& block, Patch& into, const Patch& from, const Pick& pick) {
  FOR_PATCH(i, j) block.left[patch_row() + i][patch_column() + j] = from[i][j];
  __syncthreads();
  FOR_PATCH(i, j) into[i][j] = pick(block.left, patch_row() + i, patch_column() + j);
  __syncthreads();
}

// The unscaled scores of the block's rows with the others from `first` on.
template <class T>
__device__ void score_dots(const Block<T>& block, Patch& dots, bool of_keys, int first) {
  const Rows<T> own = of_keys ? block.k() : block.q(), other = of_keys ? block.q() : block.k();
  block.dots(dots, own, other, first);
#pragma unroll 1
  for (int turn = 0; turn < 4 && block.problem.relative.table; ++turn) {
    const bool of_own = turn < 2, earlier = turn % 2;
    const Rows<T> table = positions(block, of_keys == of_own, (first - block.first_row) / kSide - earlier, of_keys);
    Patch term;
    block.dots(term, of_own ? own : other, of_own ? block.first_row : first, table, 0);
    rearrange(block, term, term, [&](const Tile& tile, int i, int j) {
      return (j < i) == earlier ? tile[of_own ? i : j][(j - i) & (kSide - 1)] : 0.f;
    });
    FOR_PATCH(i, j) dots[i][j] += term[i][j];
  }
}

// What row i of a tile of dS holds for `place` in the later or the earlier of its blocks of offsets.
__device__ inline float by_offset(const Tile& d_scores, int i, int place, bool earlier) {
  return (i + place >= kSide) == earlier ? d_scores[i][(i + place) % kSide] : 0.f;
}

// What the positions add to the gradient of the block's own rows.
template <class T>
__device__ void add_position_gradient(const Block<T>& block, Patch& d_own, const Patch& d_s, bool of_keys, int first) {
#pragma unroll 1
  for (int earlier = 0; earlier < 2 && block.problem.relative.table; ++earlier) {
    Patch weights;
    rearrange(block, weights, d_s, [&](const Tile& tile, int i, int j) { return by_offset(tile, i, j, earlier); });
    block.add_weighted(d_own, weights, positions(block, of_keys, (first - block.first_row) / kSide - earlier, of_keys),
                       0);
  }
}

}  // namespace engine::kernels::general
